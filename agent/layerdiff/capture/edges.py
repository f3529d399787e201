"""Equal tensors are stored once. The calls that share one are the edges of the model's graph."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.records import Call, Layout, TensorSpec
from layerdiff_core.rows import ROW, Rows


class Digester:
    """Turns the row hashes of consecutive tensors into one number for each tensor."""

    def __init__(self, counts: Sequence[int], widths: Sequence[int], integer: Sequence[bool]):
        self.counts = np.array(counts, np.int64)
        self.bounds = np.concatenate([[0], np.cumsum(self.counts)])
        within = np.arange(self.bounds[-1]) - np.repeat(self.bounds[:-1], self.counts)
        self._row_keys = _mixed(within.astype(np.uint64) + np.uint64(1))
        kinds = np.array(widths, np.uint64) * np.uint64(2) + np.array(integer, np.uint64)
        self._shape_keys = _mixed(_mixed(kinds) + self.counts.astype(np.uint64))

    def digests(self, hashes: NDArray[np.uint64]) -> list[int]:
        sums = np.zeros(len(hashes) + 1, np.uint64)
        np.cumsum(_mixed(hashes + self._row_keys), out=sums[1:])
        digests: list[int] = (np.diff(sums[self.bounds]) + self._shape_keys).tolist()
        return digests


def merge_equal(
    calls: Sequence[Call], tensors: Sequence[TensorSpec], rows: Sequence[Rows]
) -> tuple[Layout, Rows, list[int]]:
    """Merge tensors with equal rows and axis. Also gives the old index of each that is left.

    `rows` has each tensor's summaries. Tensors with statistics only are never merged.
    """
    digester = Digester(
        [len(part) for part in rows],
        [tensor.width for tensor in tensors],
        ["float" not in tensor.dtype for tensor in tensors],
    )
    digests = digester.digests(np.concatenate([np.zeros(0, ROW), *rows])["hash"])
    first: dict[tuple[int, int, int], int] = {}
    kept: list[int] = []
    specs: list[TensorSpec] = []
    renumbered = []
    for index, (tensor, digest) in enumerate(zip(tensors, digests, strict=True)):
        key = (digest, tensor.axis, index if tensor.statistics_only else -1)
        number = first.setdefault(key, len(kept))
        if number == len(kept):
            kept.append(index)
            specs.append(tensor)
        elif tensor.logits and not specs[number].logits:
            kept[number], specs[number] = index, tensor
        renumbered.append(number)

    def slots(pairs: tuple[tuple[str, int], ...]) -> tuple[tuple[str, int], ...]:
        return tuple((slot, renumbered[index]) for slot, index in pairs)

    merged = [c._replace(inputs=slots(c.inputs), outputs=slots(c.outputs)) for c in calls]
    stored = np.concatenate([np.zeros(0, ROW), *(rows[index] for index in kept)])
    return Layout(tuple(merged), tuple(specs)), stored, kept


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
