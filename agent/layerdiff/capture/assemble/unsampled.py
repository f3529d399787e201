"""Takes the requests that are not sampled out of a pass, so that nothing of them is stored."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.records import Pass, TokenFlag
from layerdiff_core.schedule import Schedule


def without_unsampled(item: Pass, sampled: NDArray[np.bool_]) -> Pass:
    left, numbers = np.flatnonzero(sampled).tolist(), np.cumsum(sampled) - 1
    real = item.tokens["flags"] & TokenFlag.PADDING == 0
    stays = sampled[item.tokens["sequence"]] & real
    item.tokens, item.axes = item.tokens[stays], item.axes[:, stays]
    if len(item.logprobs):
        item.logprobs = item.logprobs[stays]
    item.tokens["sequence"] = numbers[item.tokens["sequence"]]
    item.requests = item.requests and tuple(item.requests[n] for n in left)
    if len(item.conditions):
        item.conditions = item.conditions[left]
    known = item.schedule or Schedule()
    item.schedule = Schedule(
        batch_size=known.batch_size or len(sampled),
        batch_tokens=known.batch_tokens or int(real.sum()),
        graph=known.graph,
        slots=tuple(known.slots[n] if known.slots else n for n in left),
        cached=known.cached and tuple(known.cached[n] for n in left),
        cached_ids={int(numbers[n]): ids for n, ids in known.cached_ids.items() if sampled[n]},
    )
    return item
