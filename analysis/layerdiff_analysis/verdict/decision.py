"""Gives a report the verdict and the summary that follow from its reasons."""

from collections.abc import Iterable, Sequence

from pydantic import JsonValue

from layerdiff_core.models.report import Report
from layerdiff_core.models.verdict import Reason, decide

_MOST_TOLD = 3  # reasons of one kind in a summary
_EARLIER = "Earlier in the run:"


def fault(code: str, message: str, **facts: JsonValue) -> Reason:
    return Reason(kind="fault", code=code, message=message, facts=facts)


def doubt(code: str, message: str, **facts: JsonValue) -> Reason:
    return Reason(kind="doubt", code=code, message=message, facts=facts)


def no_data(code: str, message: str, **facts: JsonValue) -> Reason:
    """With the fact `caveat=True`, the summary of a pass has the message too."""
    return Reason(kind="no_data", code=code, message=message, facts=facts)


def agrees(code: str, message: str, **facts: JsonValue) -> Reason:
    return Reason(kind="agrees", code=code, message=message, facts=facts)


def equal(code: str, message: str, **facts: JsonValue) -> Reason:
    return Reason(kind="equal", code=code, message=message, facts=facts)


def has_evidence(reasons: Iterable[Reason]) -> bool:
    return any(reason.kind in ("agrees", "equal") for reason in reasons)


def decided(report: Report, reasons: Iterable[Reason]) -> Report:
    """A copy of the report with these reasons in place of its own."""
    kept = list(reasons)
    update = {"reasons": kept, "verdict": decide(kept), "summary": summarize(kept)}
    return report.model_copy(update=update)


def with_reasons(report: Report, *reasons: Reason) -> Report:
    """A copy of the report with more reasons, decided again."""
    return decided(report, [*report.reasons, *reasons])


def summarize(reasons: Sequence[Reason]) -> str:
    """The messages of the reasons that decided the verdict."""

    def of(*kinds: str) -> list[Reason]:
        return [reason for reason in reasons if reason.kind in kinds and reason.message]

    evidence = of("agrees") or of("equal")
    caveats = [reason for reason in of("no_data") if reason.facts.get("caveat")]
    lacks = [] if evidence else [reason for reason in of("no_data") if reason not in caveats]
    if of("fault"):
        return _told([*of("fault")[:_MOST_TOLD], *of("doubt")[:1]])
    if of("doubt"):
        scopes = (reason.facts.get("scope") for reason in evidence if not _is_earlier(reason))
        scope = next(filter(None, scopes), None)
        told = _told([*lacks[:1], *of("doubt")[:_MOST_TOLD]])
        return f"No fault was found in {scope}. {told}" if scope else told
    if evidence:
        current = [reason for reason in evidence if not _is_earlier(reason)]
        return _told([*(current or evidence), *caveats])
    return _told(lacks) or "Nothing was compared."


def _told(reasons: list[Reason]) -> str:
    earlier = [reason.message for reason in reasons if _is_earlier(reason)]
    current = [reason.message for reason in reasons if not _is_earlier(reason)]
    return " ".join(dict.fromkeys([*current, *[_EARLIER] * bool(earlier), *earlier]))


def _is_earlier(reason: Reason) -> bool:
    return bool(reason.facts.get("earlier"))
