"""A pass's rows, by tensor and by token."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.records import UNMAPPED, Pass, TokenFlag

Flags = NDArray[np.bool_]


class PassRows:
    def __init__(self, item: Pass) -> None:
        self.item = item

    @cached_property
    def real(self) -> Flags:
        """All rows but those of padding. In a padded pass, rows of unknown tokens are left out."""
        item = self.item
        padding = (item.tokens["flags"] & int(TokenFlag.PADDING)) != 0
        if not padding.any():
            return np.ones(len(item.rows), bool)
        real = np.zeros(len(item.rows), bool)
        kept = [rows[(rows >= 0) & ~padding] for rows in item.axes]
        for spec, start in zip(item.layout.tensors, item.layout.row_starts.tolist(), strict=False):
            for segment in range(len(spec.segments) if spec.axis != UNMAPPED else 0):
                real[start + segment * spec.rows + kept[spec.axis]] = True
        return real

    def highest(self, values: NDArray[np.generic]) -> NDArray[np.float64]:
        """Each tensor's largest value among its real rows. Meaningless for one with no rows."""
        cuts = np.minimum(self.item.layout.row_starts[:-1], len(values))
        padded = np.append(np.where(self.real, values, 0), 0)  # Every cut must be inside.
        return np.maximum.reduceat(padded, cuts).astype(np.float64)

    def of(self, flags: Flags, tensor: int) -> Flags:
        """The tensor's rows that are flagged in any segment."""
        layout = self.item.layout
        own = flags[layout.row_starts[tensor] : layout.row_starts[tensor + 1]]
        return np.asarray(own.reshape(-1, layout.tensors[tensor].rows).any(axis=0))

    def tokens(self, flags: Flags, tensor: int) -> Flags:
        """The tokens whose rows are flagged in the tensor."""
        axis = self.item.layout.tensors[tensor].axis
        if axis == UNMAPPED:
            return np.zeros(len(self.item.tokens), bool)
        rows = self.item.axes[axis]
        return np.asarray((rows >= 0) & self.of(flags, tensor)[rows])
