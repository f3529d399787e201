"""Calls that are traced, captured or replayed, where no Python runs for each module."""

import functools
import sys
from typing import Any

import torch
from torch.nn import Module

from layerdiff.capture import models, switches
from layerdiff.capture.unseen import report_unseen
from layerdiff.import_hook import when_imported

_kept_out = False


def install() -> None:
    when_imported("torch._dynamo", _join_dynamo)
    _watch_cuda_graphs()


def keep_out() -> None:
    """For an engine that compiles and captures by itself. Its adapter says what goes unseen."""
    global _kept_out
    _kept_out = True


def may_record(module: Module | None) -> bool:
    """Whether a graph that is traced now should be able to record this module, or a dump, later."""
    if module is None:
        return not _kept_out and (switches.attached or switches.follows_every_model())
    model = models.known_owner(module)
    attached = model is not None and models.attachments.get(model.root) is not None
    return not _kept_out and (attached or switches.follows_every_model())


def can_record() -> bool:
    """Whether a pass that begins now computes real values."""
    modes = torch._C._TorchDispatchModeKey
    return not (
        torch._C._get_tracing_state()
        or torch.compiler.is_compiling()
        or torch._C._get_dispatch_mode(modes.FAKE)
        or torch._C._get_dispatch_mode(modes.PROXY)
        or torch._C._functorch.peek_interpreter_stack()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def report_scripted(root: Module) -> None:
    scripted = (module for module in root.modules() if isinstance(module, torch.jit.ScriptModule))
    if any(next(module.children(), None) is not None for module in scripted):
        report_unseen(
            "Layers inside TorchScript modules are not recorded.",
            "Run the module as it was before torch.jit.script or trace to record them.",
        )


def _join_dynamo() -> None:
    try:
        from layerdiff.capture import graph_tracing

        graph_tracing.install()
    except Exception as error:
        _report_when_compiling(error)
    counters = torch._dynamo.utils.counters
    if "stats" in counters and counters["stats"]["unique_graphs"]:
        report_unseen(
            "Layers in graphs that were compiled before layerdiff attached are not recorded.",
            "Attach first, or call torch.compiler.reset() after attaching.",
        )


def _report_when_compiling(error: Exception) -> None:
    """Most programs import dynamo and never use it, so wait for the first compilation."""
    sys.modules["torch._dynamo"].on_compile_start(
        lambda *_: report_unseen(
            f"Layers inside torch.compile are not recorded with torch {torch.__version__} "
            f"({error!r}).",
            "Run with TORCH_COMPILE_DISABLE=1 to record them.",
        )
    )


def _watch_cuda_graphs() -> None:
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def reported_replay(graph: Any) -> None:
        if not _kept_out:
            report_unseen(
                "Layers that run by CUDA-graph replay are not recorded.",
                "Turn the program's CUDA graphs off to record them.",
            )
        replay(graph)

    torch.cuda.CUDAGraph.replay = reported_replay  # type: ignore[method-assign,assignment]
