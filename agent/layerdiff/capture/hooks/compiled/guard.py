"""Whether a call computes real values, and whether a graph should be able to record it."""

import torch
from torch.nn import Module

from layerdiff.capture.model import models

_kept_out = False


def keep_out() -> None:
    """For an engine that compiles and captures by itself. Its adapter says what goes unseen."""
    global _kept_out
    _kept_out = True


def may_record(module: Module | None) -> bool:
    """Whether a graph that is traced now should be able to record this module, or a dump, later."""
    followed = models.any_followed() if module is None else models.is_followed(module)
    return followed and not _kept_out


def can_record(probing: bool = False) -> bool:
    """Whether a pass that begins now computes real values, or is captured with probes."""
    modes = torch._C._TorchDispatchModeKey
    return not (
        torch._C._get_tracing_state()
        or torch.compiler.is_compiling()
        or torch._C._get_dispatch_mode(modes.FAKE)
        or torch._C._get_dispatch_mode(modes.PROXY)
        or torch._C._functorch.peek_interpreter_stack()
        or (
            not probing and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        )
    )
