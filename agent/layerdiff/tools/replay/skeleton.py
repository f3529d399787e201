"""Builds a checkpoint's model with no memory behind its parameters."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from layerdiff.tools.replay.checkpoint import Checkpoint
from layerdiff.tools.replay.recording import ReplayError
from layerdiff_core.errors import first_line

_LARGEST_REAL = 1 << 20  # elements


def build_skeleton(checkpoint: Checkpoint, root: str, dtype: str, attention: str | None) -> Any:
    """Parameters are on the meta device. Buffers are real, since no checkpoint holds most."""
    config = copy.deepcopy(checkpoint.config)
    vars(config).pop("quantization_config", None)
    recorded: Any = getattr(transformers, root, None)
    # An engine's class can share its name with Hugging Face's for another architecture.
    fits = getattr(recorded, "config_class", None) is type(config)
    if not fits and config.architectures:  # an embedding model or a classifier has no LM head
        recorded = getattr(transformers, config.architectures[0], None)
        fits = getattr(recorded, "config_class", None) is type(config)
        fits = fits and not recorded.can_generate()
    build = recorded._from_config if fits else transformers.AutoModelForCausalLM.from_config
    options: dict[str, Any] = {"dtype": getattr(torch, dtype), "attn_implementation": attention}
    if hasattr(config, "_experts_implementation"):
        options["experts_implementation"] = "eager"  # this one takes one expert at a time
    hook = register_module_parameter_registration_hook(_on_meta)  # type: ignore[arg-type]
    try:
        with _LargeOnMeta():
            return build(config, **options).eval()
    except (ValueError, ImportError) as error:
        cause = first_line(error)
        raise ReplayError(f'Cannot build the model of "{checkpoint.source}": {cause}') from error
    finally:
        hook.remove()


def _on_meta(module: Module, name: str, parameter: Parameter) -> Parameter | None:
    """A parameter that is there already stays the same object, so that tied weights stay tied."""
    return None if parameter.is_meta else Parameter(parameter.to("meta"), requires_grad=False)


class _LargeOnMeta(TorchFunctionMode):
    """A module allocates a parameter before it registers it, and one may not fit in memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.randn) and args:
            size = args if isinstance(args[0], int) else args[0]
            if math.prod(size) > _LARGEST_REAL:
                kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)
