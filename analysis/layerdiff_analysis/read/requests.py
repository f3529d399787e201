"""Which request each sequence of a pass belongs to."""

import numpy as np
from cachetools import LRUCache

from layerdiff_core.records import Pass, TokenFlag

_OPEN_SEQUENCES = 16_384


class RequestReader:
    """Reads one run's passes in order. With no engine's id, a request is named by its start."""

    def __init__(self) -> None:
        self._open: LRUCache[tuple[str, int, int], str] = LRUCache(_OPEN_SEQUENCES)

    def read(self, stream: str, item: Pass) -> tuple[str, ...]:
        if item.requests or not len(item.tokens):
            return item.requests
        own = item.tokens[item.tokens["flags"] & int(TokenFlag.PADDING) == 0]
        count = int(item.tokens["sequence"].max()) + 1
        names = [f"step {item.step}, sequence {n}" for n in range(min(count, len(item.tokens)))]
        ends = dict(zip(own["sequence"].tolist(), own["name"].tolist(), strict=True))
        for first in own[np.unique(own["sequence"], return_index=True)[1]]:
            if (sequence := int(first["sequence"])) < len(names):
                before = stream, sequence, int(first["previous"])
                names[sequence] = self._open.pop(before, names[sequence])
                self._open[stream, sequence, ends[sequence]] = names[sequence]
        return tuple(names)
