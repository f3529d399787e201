"""The visitors that change nothing: one keeps the model's output, and one keeps every tensor."""

import os
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from layerdiff.capture.trace.boundaries import Boundary, BoundaryTape, Seen
from layerdiff.tools.isolation.bank import BankWriter, Names
from layerdiff.tools.isolation.task import LOGITS, RESULT, Answer, Task
from layerdiff_core.config import settings
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import BUCKETS, Rows

_SPREAD = 0x9E3779B97F4A7C15
_FEWEST_TOKENS = 32


class Watcher:
    def __init__(self, task: Task) -> None:
        self.task, self.answer = task, Answer()
        self.bank = BankWriter(task.own_folder)
        self._samples: dict[bytes, int] = {}
        self._conditions = np.zeros((0, BUCKETS), np.float32)
        self._logits_width = 0
        self._room: int | None = None
        self._tape: BoundaryTape | None = None

    def visit(self, boundary: Boundary) -> dict[int, Tensor]:
        if boundary.tape is not self._tape:
            self._tape = boundary.tape
            self.begin_pass(boundary.tape)
        shown = dict(self.at(boundary))
        if boundary.arguments is None and boundary.seen:
            self._keep_output(boundary, boundary.seen[0])
        if not boundary.tape.stack:
            self.end_pass()
        return shown

    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        return {}

    def begin_pass(self, tape: BoundaryTape) -> None:
        token_bytes = _token_bytes(tape.model.root) if self._room is None else 0
        self.choose_tokens(tape.feed.tokens.table, tape.feed.tokens.conditions, token_bytes)

    def close(self) -> None:
        """Undo what a pass that raised has left behind."""

    def choose_tokens(self, table: Rows, conditions: NDArray[np.float32], token_bytes: int) -> None:
        """Keep a token's context before the token, which could not be judged without it."""
        self._conditions = conditions
        if self._room is None:
            self._room = max(settings.size("FULL_BYTES") // max(token_bytes, 1), _FEWEST_TOKENS)
        table = table[table["flags"] & TokenFlag.PADDING == 0]
        whole = table["flags"] & (TokenFlag.BIDIRECTIONAL | TokenFlag.ANONYMOUS) != 0
        kept = self.answer.tokens
        for sequence in np.unique(table["sequence"][whole]).tolist():
            names = set(table["name"][whole & (table["sequence"] == sequence)].tolist()) - kept
            fits = not kept or len(kept) + len(names) <= self._room
            kept.update(names if fits else ())
            self.answer.tokens_left_out += len(names) * (not fits)
        for name in np.sort(table[~whole], order="position")["name"].tolist():
            if len(kept) < self._room:
                kept.add(name)
            self.answer.tokens_left_out += name not in kept

    def end_pass(self) -> None:
        self.bank.write()
        (self.task.own_folder / f"{os.getpid()}.json").write_text(self.answer.model_dump_json())

    def names_of(self, seen: Seen) -> Names:
        """Equal tokens of different images are told apart by the order in which those came."""
        names, conditions = seen.tokens["name"], self._conditions
        if not len(conditions):
            return names
        numbers = [
            self._samples.setdefault(row.tobytes(), len(self._samples)) for row in conditions
        ]
        salts = np.array([number * _SPREAD % (1 << 64) for number in numbers], np.uint64)
        return np.where(names != 0, names ^ salts[seen.tokens["sequence"]], names)

    def keep(self, key: str, seen: Seen) -> None:
        kept = self.answer.tokens
        wanted = np.array([name in kept for name in seen.tokens["name"].tolist()], bool)
        # The rows of an image's patches have no fed token, and belong to the sample.
        wanted |= (seen.tokens["flags"] & TokenFlag.ANONYMOUS != 0) & (
            len(kept) <= (self._room or 0)
        )
        kept.update(seen.tokens["name"][wanted].tolist())
        self.bank.add(key, self.names_of(seen)[wanted], matrix_of(seen)[torch.from_numpy(wanted)])

    def _keep_output(self, boundary: Boundary, main: Seen) -> None:
        self._logits_width = main.width if main.is_logits else self._logits_width
        if not boundary.tape.stack and main.tensor.is_floating_point():
            self.keep(LOGITS if main.width == self._logits_width else RESULT, main)


class Keeper(Watcher):
    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        for seen in boundary.seen:
            self.keep(seen.key, seen)
        return {}


def matrix_of(seen: Seen) -> Tensor:
    return seen.rows_first.detach().reshape(-1, seen.width)


def _token_bytes(root: Module) -> int:
    """An upper bound on one token's rows: each matrix's input and output in float32."""
    return max(4 * sum(sum(w.shape[-2:]) for w in root.parameters() if w.ndim > 1), 1 << 12)
