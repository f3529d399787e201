"""Saying which work the agent cannot see: on stderr at once, and in the report's coverage."""

from layerdiff import session
from layerdiff.capture import switches
from layerdiff_core.events import Unseen
from layerdiff_core.notices import notify

_reported: set[str] = set()


def report_unseen(reason: str, fix: str) -> None:
    if reason not in _reported and switches.enabled():
        _reported.add(reason)
        notify(f"{reason} {fix}")
        session.emit(Unseen(reason=reason, fix=fix))
