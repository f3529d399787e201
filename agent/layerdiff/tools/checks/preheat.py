"""Learning how far healthy calls move, so that later ones need no second opinion."""

from collections import Counter

import torch

from layerdiff.rerun.call import Call

DEFAULT_STEPS = 15
_CALLS_A_STEP = 20
_MARGIN = 2

_Kind = tuple[str, torch.dtype]


class Preheat:
    """One limit for each operator or module class, and dtype."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._first_step: int | None = None
        self._samples: Counter[tuple[_Kind, int]] = Counter()
        self.limits: dict[_Kind, float] = {}

    def wants(self, call: Call, step: int) -> bool:
        """Whether to check this call against the CPU and learn from it."""
        if self._first_step is None:
            self._first_step = step
        if step - self._first_step >= self._steps:
            return False
        self._samples[_kind(call), step] += 1
        return self._samples[_kind(call), step] <= _CALLS_A_STEP

    def learn(self, call: Call, healthy_error: float) -> None:
        if healthy_error < 1:  # a row that changed entirely, or a discrete one, sets no scale
            self.limits[_kind(call)] = max(self.limit(call), _MARGIN * healthy_error)

    def limit(self, call: Call) -> float:
        return self.limits.get(_kind(call), 0.0)


def _kind(call: Call) -> _Kind:
    return call.op or call.cls, call.precision.coarsest
