"""Builds a pass from numpy arrays."""

import time
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.arrays.tokens import GivenTokens
from layerdiff_core.naming import anonymous_names
from layerdiff_core.records import (
    TOKEN,
    UNMAPPED,
    Call,
    ContextValue,
    Layout,
    Pass,
    Segment,
    TensorSpec,
    TokenFlag,
)
from layerdiff_core.rows import ROW, TOP, Rows, summarize, summarize_logits

_ELEMENTS_AT_ONCE = 1 << 20  # summarizing needs about 60 bytes of scratch memory for each
_MOST_ROWS = 1 << 16


class PassBuilder:
    """With no tokens, each array's rows are named by their place, as the dumper's are."""

    def __init__(self, root: str, step: int, tokens: GivenTokens | None) -> None:
        self._root, self._step, self._tokens = root, step, tokens
        self._table = [tokens.table] if tokens else []
        self._axes: dict[object, NDArray[np.int64]] = {}
        self._specs: list[TensorSpec] = []
        self._rows: list[Rows] = [np.zeros(0, ROW)]
        self._top: list[Rows] = [np.zeros(0, TOP)]
        self._logprobs = np.zeros(0, np.float32)
        self.calls: list[Call] = []

    def fits(self, array: NDArray[Any]) -> bool:
        """Whether its shape gives it a row for each token."""
        return self._cut(array.shape) is not None

    def add_tensor(
        self, array: NDArray[Any], logits: bool = False, dtype: str | None = None
    ) -> int:
        """`dtype` is the one that the values had, if they have been widened since."""
        dtype = dtype or array.dtype.name
        if array.dtype.name.startswith(("bfloat16", "float8")):
            array = array.astype(np.float32)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"arrays of {dtype} cannot be summarized")
        cut = self._cut(array.shape) or self._by_place(array.shape)
        count, axis = cut or (prod(array.shape[:-1]), UNMAPPED)
        is_heads_first = array.ndim == 4 and self._tokens and array.shape[1] != self._tokens.length
        ordered = array.swapaxes(1, 2) if cut and is_heads_first else array
        matrix = ordered.reshape(count if count <= _MOST_ROWS or cut else 1, -1)
        step = max(_ELEMENTS_AT_ONCE // max(matrix.shape[1], 1), 1)
        for start in range(0, len(matrix), step):
            self._rows.append(summarize(matrix[start : start + step]))
            self._top += [summarize_logits(matrix[start : start + step])] if logits else []
        segments = (Segment(matrix.shape[1]),)
        self._specs.append(TensorSpec(dtype, array.shape, len(matrix), segments, axis, logits))
        if logits and self._tokens and len(matrix) == len(self._tokens.table):
            self._note_logprobs(matrix, self._tokens.table)
        return len(self._specs) - 1

    def add_dump(
        self,
        name: str,
        arrays: Mapping[str, NDArray[Any]],
        context: tuple[tuple[str, ContextValue], ...] = (),
        dtype: str | None = None,
    ) -> None:
        is_logits = name.rpartition(".")[2] in ("lm_head", "logits") and len(arrays) == 1
        outputs = tuple(
            (slot, self.add_tensor(array, is_logits and self.fits(array), dtype))
            for slot, array in arrays.items()
            if array.size
        )
        self.calls.append(Call(name, "", -1, (), outputs, "dump", context))

    def finish(self, context: dict[str, ContextValue]) -> Pass:
        tokens = np.concatenate([np.zeros(0, TOKEN), *self._table])
        axes = np.full((len(self._axes), len(tokens)), -1, np.int32)
        for axis, places in zip(axes, self._axes.values(), strict=True):
            axis[: len(places)] = places
        return Pass(
            root=self._root,
            step=self._step,
            layout=Layout(tuple(self.calls), tuple(self._specs)),
            tokens=tokens,
            axes=axes,
            rows=np.concatenate(self._rows),
            top=np.concatenate(self._top),
            context=context,
            time=time.time(),
            logprobs=self._logprobs,
        )

    def _cut(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """The number of rows, and their axis."""
        if self._tokens is None:
            return None
        batch, length = self._tokens.batch, self._tokens.length
        places = np.arange(batch * length)
        is_heads_first = len(shape) == 4 and (shape[0], shape[2]) == (batch, length)
        if shape[:2] == (batch, length) or (is_heads_first and shape[3] != length):
            return len(places), self._axis("tokens", places)
        if shape[:1] == (len(places),):
            return len(places), self._axis("tokens", places)
        if shape[:2] == (1, length) or (len(shape) == 2 and shape[0] == length):
            return length, self._axis("broadcast", places % length)
        if shape[:2] == (length, batch):
            return len(places), self._axis("transposed", places % length * batch + places // length)
        return None

    def _by_place(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        if self._tokens is not None:
            return None
        counts = (prod(shape[:dimensions]) for dimensions in range(len(shape) - 1, 0, -1))
        count = next((each for each in counts if each <= _MOST_ROWS), 1)
        if count not in self._axes:
            group, before = np.zeros(count, TOKEN), sum(map(len, self._table))
            group["name"] = np.array(anonymous_names(count, "dump", self._step, count), np.uint64)
            group["previous"][1:], group["position"] = group["name"][:-1], np.arange(count)
            group["id"], group["flags"] = -1, TokenFlag.ANONYMOUS
            self._table.append(group)
            self._axes[count] = np.append(np.full(before, -1), np.arange(count))
        return count, list(self._axes).index(count)

    def _axis(self, name: str, places: NDArray[np.int64]) -> int:
        self._axes.setdefault(name, places)
        return list(self._axes).index(name)

    def _note_logprobs(self, logits: NDArray[Any], tokens: Rows) -> None:
        totals = np.concatenate(self._top)["logsumexp"][-len(logits) :]
        follows = (tokens["previous"][1:] == tokens["name"][:-1]) & (tokens["name"][:-1] != 0)
        at = np.flatnonzero(follows & (tokens["id"][1:] < logits.shape[1]))
        self._logprobs = np.full(len(tokens), np.nan, np.float32)
        self._logprobs[at + 1] = logits[at, tokens["id"][at + 1]] - totals[at]
