"""The in-process checks of a run, totalled."""

from layerdiff_core.events import CheckOutcome
from layerdiff_core.models.api import CheckResult
from layerdiff_server.store.runs.frames import events
from layerdiff_server.store.runs.runs import RunRecord
from layerdiff_server.store.runs.window import Window
from layerdiff_server.store.store import Store

_WORST_FIRST = ("failed", "error", "skipped", "passed")


def check_results(store: Store, run: RunRecord, window: Window) -> list[CheckResult]:
    """Failures first, then in order of execution."""
    found: dict[tuple[object, ...], CheckResult] = {}
    for rank, event in events(store, run, CheckOutcome, window):
        # A module may be skipped for several reasons, and each is worth a line.
        reason = event.message if event.status == "skipped" else ""
        key = (event.check, event.module, event.op, event.status, rank, reason)
        if key in found:
            found[key].calls += event.calls
        else:
            found[key] = CheckResult(rank=rank, **event.model_dump(exclude={"kind"}))
    return sorted(found.values(), key=lambda result: _WORST_FIRST.index(result.status))
