"""Typed reasons, and the one function that turns them into a verdict."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

Verdict = Literal["identical", "within_noise", "regression", "inconclusive"]
ReasonKind = Literal["fault", "doubt", "no_data", "agrees", "equal"]

PASSES: tuple[Verdict, ...] = ("identical", "within_noise")


class Reason(BaseModel):
    """One thing that a comparison showed, or failed to show.

    A `fault` is a regression, and a `doubt` blocks a pass. `agrees` and `equal` are the evidence
    that a pass needs. `no_data` says why there is none, and takes nothing from evidence elsewhere.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="null")

    kind: ReasonKind
    code: str  # such as "culprit", "gate_failed" or "data_lost"
    message: str = ""  # whole sentences for people; programs read `code` and `facts`
    facts: dict[str, JsonValue] = {}


def decide(reasons: Iterable[Reason]) -> Verdict:
    """A pass needs positive evidence, and no fault or doubt beside it."""
    kinds = {reason.kind for reason in reasons}
    if "fault" in kinds:
        return "regression"
    if "doubt" in kinds:
        return "inconclusive"
    if "agrees" in kinds:
        return "within_noise"
    return "identical" if "equal" in kinds else "inconclusive"
