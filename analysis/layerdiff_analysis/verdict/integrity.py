"""Reasons from what a run reports of itself: passes that raised, lost data and unseen work."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from layerdiff_analysis.read.mishaps import Mishaps
from layerdiff_analysis.verdict.decision import doubt, fault
from layerdiff_core.models.verdict import Reason

# These stop a pass from outside, and say nothing against the model.
_INTERRUPTS = frozenset({"KeyboardInterrupt", "SystemExit", "GeneratorExit", "CancelledError"})


def mishap_reasons(
    mishaps: Mishaps, side: str, raised_before: Mapping[str, int | None] | None = None
) -> Iterator[Reason]:
    """`side` is "candidate", "baseline" or "run". `raised_before` is the baseline's `raised`."""
    for name, step in mishaps.raised.items():
        where = "" if step is None else f" at step {step}"
        words = f"A pass of the {side} raised {name[:100]}{where}, and gave no output."
        is_shared = raised_before is not None and raised_before.get(name, -1) == step
        is_own = side != "baseline" and name not in _INTERRUPTS and not is_shared
        yield (fault if is_own else doubt)("raised", words, side=side, exception=name, step=step)
    if mishaps.has_losses:
        words = f"The {side} lost recorded data, and a fault could be in it. Record it again."
        yield doubt("data_lost", words, side=side)
    for event in mishaps.blocking:
        words = f"The agent did not see all of the {side}'s work. {event.reason} {event.fix}"
        yield doubt("unseen", words.strip(), side=side)


def missing_requests(kind: Literal["doubt", "no_data"], facts: dict[str, Any]) -> Reason:
    """`facts["requests"]` has the numbers of the baseline's requests that have not been seen."""
    lacks = f"lacks {len(facts['requests']):,} of the baseline's requests"
    words = f"The candidate is still running, and {lacks} so far."
    if kind == "doubt":
        words = (
            f"The candidate {lacks}, and not all of its processes have ended in good order. A "
            "fault could be in what is missing. Let it finish, or record it again."
        )
    return Reason(kind=kind, code="requests_missing", message=words, facts=facts)
