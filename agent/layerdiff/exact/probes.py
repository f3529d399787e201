"""The directions along which inner product distortion is measured."""

from typing import Any

import numpy as np

from layerdiff.exact.blocks import BLOCK_COLUMNS, Floats, Operand, ShapeError


class Probes:
    """Seeded unit vectors, or the rows that really consume the tensor."""

    def __init__(self, probes: Any, width: int, seed: int) -> None:
        self._seed = seed
        self._given: list[Floats] = []
        if isinstance(probes, int):
            if probes < 1:
                raise ValueError(f"probes is {probes}. Give 1 or more, or a tensor of probe rows.")
            drawn = self._generator(0).standard_normal((probes, min(width, BLOCK_COLUMNS)))
            self._drawn = drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
            return
        given = Operand(probes, "probe tensor")
        if given.width != width or not given.size:
            raise ShapeError(
                f"The probes have shape {given.shape}, and rows are {width} wide. "
                f"Give probes of shape [count, {width}]."
            )
        self._given = list(given.column_blocks(given.data.reshape(-1, width)))

    def project(self, block: Floats, index: int) -> Floats:
        """Inner products with the probes' part in the `index`th block of columns."""
        if self._given:
            return block @ self._given[index].T
        columns = block.shape[-1]
        if index:  # fresh signs make the same numbers independent of the first block's
            block = block * self._generator(index).choice([-1, 1], columns)
        return np.asarray(block @ self._drawn[:, :columns].T)

    def _generator(self, block: int) -> np.random.Generator:
        # Not the plain seed: data drawn from it would be its own first probe.
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(0x1BD, block)))
