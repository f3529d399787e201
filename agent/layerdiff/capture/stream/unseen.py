"""Saying which work the agent cannot see: on stderr at once, and in the report's coverage."""

import torch
from torch.nn import Module

from layerdiff.capture.state.switches import switches
from layerdiff.capture.stream import writer
from layerdiff_core.events import Unseen
from layerdiff_core.notices import notify


def report_unseen(reason: str, fix: str) -> None:
    """Once in each run."""
    if switches.enabled() and reason not in (reported := writer.current().unseen):
        reported.add(reason)
        notify(f"{reason} {fix}")
        writer.emit(Unseen(reason=reason, fix=fix))


def report_scripted(root: Module) -> None:
    scripted = (module for module in root.modules() if isinstance(module, torch.jit.ScriptModule))
    if any(next(module.children(), None) is not None for module in scripted):
        report_unseen(
            "Layers inside TorchScript modules are not recorded.",
            "Run the module as it was before torch.jit.script or trace to record them.",
        )
