"""Builds passes from numpy arrays, for dumps, imports and runtimes other than torch."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.arrays.tokens import GivenTokens
from layerdiff.capture.assemble.thinning import Thinner, is_nonfinite
from layerdiff.capture.assemble.unsampled import without_unsampled
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.state.context import Context
from layerdiff.capture.trace.allowance import Allowance
from layerdiff.capture.trace.shapes import TOKENS, Axis, RowSplit, Subset, split_rows, unmapped
from layerdiff.capture.trace.tokens import NONFINITE_ROWS, Mask, Picks, TokenTable
from layerdiff_core.format import limits
from layerdiff_core.format.whole import packed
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
from layerdiff_core.rows import BUCKETS, ROW, TOP, Rows, summarize, summarize_logits
from layerdiff_core.schedule import Schedule

Array = NDArray[Any]
Summarizer = Callable[[Array, bool], tuple[Rows, Rows]]  # (matrix, is logits) to (ROW, TOP)

# Half of a frame's limit, which leaves room for the layout and for one wide token.
PASS_BYTES = limits.FRAME_BYTES // 2
_ELEMENTS_AT_ONCE = 1 << 20  # summarizing needs about 60 bytes of scratch memory for each
_JOINED_CALLS = 2000


def summarize_in_numpy(matrix: Array, logits: bool) -> tuple[Rows, Rows]:
    step = max(_ELEMENTS_AT_ONCE // max(matrix.shape[1], 1), 1)
    pieces = [matrix[start : start + step] for start in range(0, len(matrix), step)]
    tops = [summarize_logits(piece) for piece in pieces if logits]
    return np.concatenate([*map(summarize, pieces)]), np.concatenate([np.zeros(0, TOP), *tops])


@dataclass
class Summarized:
    spec: TensorSpec  # its axis is numbered when the pass is finished
    axis: Axis | None
    rows: Rows
    top: Rows
    whole: Array | None = None  # [rows, width], with bfloat16 as its bits

    @property
    def row_bytes(self) -> int:
        whole = 0 if self.whole is None else self.whole[0].nbytes
        return ROW.itemsize + TOP.itemsize * self.spec.logits + whole


class PassBuilder:
    """Add tensors, append to `calls`, and then take `passes()` or give it to a `Writer`.

    An array is read at once, so its owner may change it afterwards. With no tokens, rows are
    named by the step, their number and `place`.
    """

    def __init__(
        self,
        root: str,
        step: int,
        tokens: GivenTokens | None,
        context: Mapping[str, ContextValue] | None = None,
        *,
        allowance: Allowance | None = None,
        place: tuple[int, ...] = (),
        summarizer: Summarizer = summarize_in_numpy,
    ) -> None:
        self.root, self.step, self.tokens, self.context = root, step, tokens, dict(context or {})
        self.calls: list[Call] = []
        self.tensors: list[Summarized] = []
        self.conditions = np.zeros((0, BUCKETS), np.float32)  # as in `Pass`
        self.requests: tuple[str, ...] = ()
        self.schedule: Schedule | None = None
        self.picks: dict[Subset, Picks] = {}  # the tokens behind each axis that has a subset
        self.time: float | None = time.time()
        self.budget, self.one_in = 0, 1  # LAYERDIFF_PASS_TOKENS and LAYERDIFF_THIN
        self.keeps_first_nonfinite = False
        self.stray = False  # it holds dumps, which may join the others of their step
        self.refused = 0  # tensors that there was no room to keep whole
        self._allowance, self._summarizer = allowance or Allowance(0), summarizer
        self._place = place
        self._known: dict[tuple[object, ...], int] = {}
        self._whole_row_bytes = 0
        self._logprobs = np.zeros(0, np.float32)

    @property
    def nbytes(self) -> int:
        return sum(tensor.row_bytes * len(tensor.rows) for tensor in self.tensors)

    def split(self, array: Array, last: bool = False) -> RowSplit:
        """How the array is cut into rows. With `last`, it may have one for each sequence's end."""
        shape = array.shape
        if self.tokens is None:
            return split_rows(shape, True, None)
        grid = self.tokens.grid
        # With no model to show otherwise, a shape that starts with [batch, length] is tokens.
        if grid.length and shape[:2] == (grid.batch, grid.length):
            return RowSplit(grid.batch * grid.length, TOKENS)
        found = split_rows(shape, array.dtype.kind not in "iub", grid)
        if found.order != "skip" and (found.token_axis or (grid.samples and found.encoder_axis)):
            return found
        axis, count = self.tokens.last_rows
        is_last = last and shape[:-1] in ((count,), (count, 1))
        return RowSplit(count, axis) if is_last else unmapped(shape, grid)

    def fits(self, array: Array) -> bool:
        """Whether its rows belong to the pass's tokens or samples."""
        return self.tokens is not None and _axis_of(self.split(array)) is not None

    def add_tensor(
        self,
        array: Array,
        logits: bool = False,
        dtype: str | None = None,
        *,
        whole: bool = False,
        split: RowSplit | None = None,
    ) -> int:
        """Return its index. `dtype` is the one that the values had, if they were widened since."""
        dtype, shape = dtype or array.dtype.name, array.shape
        split = split or self.split(array, logits)
        if array.dtype.name.startswith(("bfloat16", "float8")):
            array = array.astype(np.float32)
        if array.dtype.kind not in "fiubc":
            raise TypeError(f"arrays of {dtype} cannot be summarized")
        array = array.swapaxes(1, 2) if split.order == "heads_first" else array
        array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        matrix, axis = array.reshape(split.rows, -1), _axis_of(split)
        logits &= axis is not None and shape[-1:] == matrix.shape[1:] and array.dtype.kind == "f"
        spec = TensorSpec(dtype, shape, len(matrix), (Segment(matrix.shape[1]),), logits=logits)
        new = Summarized(spec, axis, *self._summarizer(matrix, logits))
        if logits and axis == TOKENS and self.tokens:
            self._note_logprobs(matrix, new.top, self.tokens.table)
        index = self.add_summarized(new)
        if self.keeps_first_nonfinite and not self._allowance.saw_nonfinite:
            self._allowance.saw_nonfinite = bool(is_nonfinite(new.rows).any())
            whole |= self._allowance.saw_nonfinite
        if whole and self.tensors[index].whole is None:
            self.keep_whole(self.tensors[index], matrix)
        return index

    def add_summarized(self, new: Summarized) -> int:
        """Equal rows become one tensor, which makes the edge from a producer to its consumers."""
        digest = blake2b(new.rows.tobytes(), digest_size=16).digest()
        key = (new.spec._replace(shape=(), logits=False), new.axis, digest)
        index = self._known.setdefault(key, len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(new)
        known = self.tensors[index]
        if new.spec.logits:
            known.spec, known.top = known.spec._replace(logits=True), new.top
        known.whole = new.whole if known.whole is None else known.whole
        return index

    def add_dump(
        self,
        name: str,
        arrays: Mapping[str, Array],
        context: Context = (),
        dtype: str | None = None,
        whole: bool = False,
    ) -> None:
        is_head = name.rpartition(".")[2] in ("lm_head", "logits") and len(arrays) == 1
        outputs = tuple(
            (slot, self.add_tensor(array, is_head and bool(self.tokens), dtype, whole=whole))
            for slot, array in arrays.items()
            if array.size
        )
        self.calls.append(Call(name, "", -1, (), outputs, "dump", context))

    def join(self, other: object) -> bool:
        """Take in a later dump of the same step and tokens. False if it needs a pass of its own."""
        if not (isinstance(other, PassBuilder) and other.stray and other.tokens is self.tokens):
            return False
        row_bytes = self._whole_row_bytes + other._whole_row_bytes
        is_full = len(self.calls) >= _JOINED_CALLS or row_bytes > PASS_BYTES // 2
        if is_full or (other.step, other.context) != (self.step, self.context):
            return False
        indices = [self.add_summarized(tensor) for tensor in other.tensors]
        for call in other.calls:
            outputs = tuple((slot, indices[index]) for slot, index in call.outputs)
            self.calls.append(call._replace(outputs=outputs))
        self._logprobs = other._logprobs if len(other._logprobs) else self._logprobs
        self._whole_row_bytes, self.refused = row_bytes, self.refused + other.refused
        return True

    def finish(self, allowance: Allowance) -> tuple[list[Pass], int]:
        return list(self.passes()), self.refused

    def passes(self) -> Iterator[Pass]:
        """One pass, or several that share out its tokens if it is too large for a frame."""
        fed, grid = (self.tokens.table, self.tokens.grid) if self.tokens else _NO_TOKENS
        table = TokenTable(fed, grid, self.step, self._place)
        table.picks = self.picks
        used = list(dict.fromkeys(tensor.axis for tensor in self.tensors if tensor.axis))
        places = [table.places(axis) for axis in used]
        axes = np.array([*map(table.widened, places)], np.int32).reshape(len(used), len(table))
        numbers = [used.index(tensor.axis) if tensor.axis else UNMAPPED for tensor in self.tensors]
        tokens, kept = table.table.copy(), self._kept(table, axes, numbers)
        thinned = ~kept & (tokens["flags"] & TokenFlag.PADDING == 0)
        tokens["flags"][thinned] |= np.uint32(TokenFlag.THINNED)
        axes[:, ~kept] = -1
        costs = np.zeros(len(tokens), np.int64)
        for tensor, number in zip(self.tensors, numbers, strict=True):
            if number != UNMAPPED:
                costs += (axes[number] >= 0) * tensor.row_bytes
        part_of = (np.cumsum(costs) - costs) // PASS_BYTES
        for part in np.unique(part_of):
            item = self._part(tokens, axes, numbers, part_of == part, is_first=not part)
            sampled = self.tokens.sampled if self.tokens else None
            yield item if sampled is None else without_unsampled(item, sampled)

    def _kept(self, table: TokenTable, axes: NDArray[np.int32], numbers: list[int]) -> Mask:
        """The tokens that are sampled and within the budget, and some beyond it that hold NaN."""
        kept = Thinner(table, self.budget, self.one_in, False).kept()
        bad = np.zeros(len(table), bool)
        for tensor, number in zip(self.tensors, numbers, strict=True):
            if number != UNMAPPED and not kept.all():
                bad |= np.append(is_nonfinite(tensor.rows), False)[axes[number]]
        kept[np.flatnonzero(bad & ~kept)[:NONFINITE_ROWS]] = True
        if self.tokens and self.tokens.sampled is not None:
            kept &= self.tokens.sampled[table.table["sequence"]]
        return kept

    def _part(
        self, tokens: Rows, axes: NDArray[np.int32], numbers: list[int], own: Mask, is_first: bool
    ) -> Pass:
        axes = axes[:, own]
        stay = [np.unique(places[places >= 0]) for places in axes]
        for places, rows in zip(axes, stay, strict=True):
            places[places >= 0] = np.searchsorted(rows, places[places >= 0])
        specs, summaries, tops, wholes = [], [np.zeros(0, ROW)], [np.zeros(0, TOP)], {}
        for index, (tensor, axis) in enumerate(zip(self.tensors, numbers, strict=True)):
            rows = np.arange(len(tensor.rows) * is_first) if axis == UNMAPPED else stay[axis]
            specs.append(tensor.spec._replace(rows=len(rows), axis=axis))
            summaries.append(tensor.rows[rows])
            tops += [tensor.top[rows]] if tensor.spec.logits else []
            if tensor.whole is not None and len(rows):
                wholes[index] = tensor.whole[rows], tensor.spec.dtype == "bfloat16"
        return Pass(
            root=self.root,
            step=self.step,
            layout=Layout(tuple(self.calls), tuple(specs)),
            tokens=tokens[own],
            axes=np.ascontiguousarray(axes),
            rows=np.concatenate(summaries),
            top=np.concatenate(tops),
            context=self.context,
            requests=self.requests,
            schedule=self.schedule,
            conditions=self.conditions,
            whole=packed(wholes),
            time=self.time,
            logprobs=self._logprobs_of(own),
        )

    def keep_whole(self, tensor: Summarized, matrix: Array) -> None:
        is_bfloat16 = tensor.spec.dtype == "bfloat16"
        row_bytes = matrix.shape[1] * (2 if is_bfloat16 else matrix.itemsize)
        size = row_bytes * len(matrix)
        # An unmapped tensor is not shared out among passes, so all of it counts as one row.
        widest = self._whole_row_bytes + (row_bytes if tensor.axis else size)
        if size > self._allowance.left or widest > PASS_BYTES // 2:
            self.refused += 1
            return
        self._allowance.left -= size
        self._whole_row_bytes = widest
        if is_bfloat16:
            matrix = (matrix.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        tensor.whole = matrix.copy()

    def _note_logprobs(self, logits: Array, top: Rows, tokens: Rows) -> None:
        follows = (tokens["previous"][1:] == tokens["name"][:-1]) & (tokens["name"][:-1] != 0)
        at = np.flatnonzero(follows & (tokens["id"][1:] < logits.shape[1]))
        self._logprobs = np.full(len(tokens), np.nan, np.float32)
        self._logprobs[at + 1] = logits[at, tokens["id"][at + 1]] - top["logsumexp"][at]

    def _logprobs_of(self, own: Mask) -> NDArray[np.float32]:
        if not len(self._logprobs):
            return self._logprobs
        anonymous = len(own) - len(self._logprobs)
        return np.pad(self._logprobs, (0, anonymous), constant_values=np.nan)[own]


_NO_TOKENS = np.zeros(0, TOKEN), Grid(1, 0)


def _axis_of(split: RowSplit) -> Axis | None:
    return split.token_axis or split.encoder_axis
