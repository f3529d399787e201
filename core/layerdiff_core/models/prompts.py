"""Removing from a report what can reveal a prompt or a secret: token ids and command lines."""

import re
from collections.abc import Iterable
from typing import Any

from layerdiff_core.models.report import Report

HIDDEN_ID = -1

_TOKEN_IDS = re.compile(r" \(id -?\d+(?:, -?\d+)*\)")  # as `token_ids` writes them
_PRIVATE_FACTS = ("token_ids", "text", "command")
_BLANK_ISOLATE = "layerdiff isolate --baseline-command BASELINE --candidate-command CANDIDATE"


def token_ids(ids: Iterable[int]) -> str:
    """The only form in which a sentence may hold token ids, so that they can be removed."""
    return f"(id {', '.join(map(str, ids))})"


def without_token_ids(sentences: str) -> str:
    return _TOKEN_IDS.sub("", sentences)


def without_prompts(report: Report) -> Report:
    """A copy that can leave the store, or go to a reader without the `prompts` scope."""
    hidden = {"baseline_token": HIDDEN_ID, "candidate_token": HIDDEN_ID}
    splits = [split.model_copy(update=hidden) for split in report.coverage.splits]
    reasons = [type(each)(**_public(each.model_dump())) for each in report.reasons]
    return report.model_copy(
        update={
            "summary": without_token_ids(report.summary),
            "reasons": reasons,
            "notes": _public(report.notes),
            "coverage": report.coverage.model_copy(update={"splits": splits}),
            "reproduction": report.reproduction
            and report.reproduction.model_copy(update={"command": None}),
            "isolate_command": report.isolate_command and _BLANK_ISOLATE,
        }
    )


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items() if key not in _PRIVATE_FACTS}
    if isinstance(value, list):
        return [_public(item) for item in value]
    return without_token_ids(value) if isinstance(value, str) else value
