"""A run's budget for whole tensors."""

from layerdiff_core.notices import warn_once

NO_ROOM = "there was no room for whole tensors"


class Allowance:
    """What is left of the budget, and whether the run's first NaN has come."""

    def __init__(self, size: int) -> None:
        self.left = size
        self.saw_nonfinite = False


def warn_of_budget() -> None:
    warn_once(
        "whole",
        "Some tensors are summarized but not kept whole, for lack of room. "
        "Raise LAYERDIFF_FULL_BYTES, or narrow LAYERDIFF_FULL or LAYERDIFF_STEPS.",
    )
