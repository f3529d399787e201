"""Saying which work the agent cannot see: on stderr at once, and in the report's coverage."""

from typing import TYPE_CHECKING

from layerdiff.capture.state.run_state import current_run
from layerdiff.capture.stream import writer
from layerdiff_core.events import Unseen
from layerdiff_core.notices import notify

if TYPE_CHECKING:
    from torch.nn import Module


def report_unseen(reason: str, fix: str, *, blocks: bool = True) -> None:
    """Report it once in each run. It blocks a pass unless the output is still recorded in full."""
    if current_run().enabled() and reason not in (reported := writer.current().unseen):
        reported.add(reason)
        notify(f"{reason} {fix}")
        writer.emit(Unseen(reason=reason, fix=fix, blocks=blocks))


def report_scripted(root: "Module") -> None:
    import torch  # the rest of this file serves programs that have none

    scripted = (module for module in root.modules() if isinstance(module, torch.jit.ScriptModule))
    if any(next(module.children(), None) is not None for module in scripted):
        report_unseen(
            "Layers inside TorchScript modules are not recorded.",
            "Run the module as it was before torch.jit.script or trace to record them.",
            blocks=False,
        )
