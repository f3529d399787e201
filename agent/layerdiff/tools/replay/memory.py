"""Plans which sequences go through the model together, so that they stay within a limit."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from layerdiff.tools.replay.plan import Sequence
from layerdiff.tools.replay.recording import ReplayError
from layerdiff.tools.replay.stages import Stages
from layerdiff_core.config.typed_text import format_size
from layerdiff_core.rows import ROW

_RESERVE = 0.1  # of the limit, for what the allocator wastes
_LIBRARY_BYTES = 48 << 20  # the pages of code and the buffers that the first pass brings in
_LEAST_FILL = 0.8  # a batch takes no sequence that is shorter than this share of its longest
_BATCH_TOKENS = 1024  # more gains no speed
_BATCH_ROWS = 400_000  # well below the size at which the agent thins a pass
_FEWEST_RECORDED = 16
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the numbers of these settings in malloc.h


@dataclass
class Batch:
    """One forward pass, padded on the right."""

    sequences: list[Sequence]
    logits: int  # the trailing positions that get logits

    @property
    def length(self) -> int:
        return len(self.sequences[0].ids)

    @property
    def tokens(self) -> int:
        return len(self.sequences) * self.length


@dataclass
class Round:
    """The passes that share one reading of the weights."""

    batches: list[Batch]
    recorded: int = 0  # tokens of each pass, if not all fit

    @property
    def is_reduced(self) -> bool:
        lacks_logits = any(each.logits < _batch(each.sequences).logits for each in self.batches)
        return bool(self.recorded) or lacks_logits

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for batch in self.batches for sequence in batch.sequences]


class Planner:
    def __init__(self, model: Any, stages: Stages, limit: int, device: torch.device) -> None:
        config = model.config.get_text_config()
        self._limit, self._is_fine = limit, stages.is_fine
        self._layer, self._head = (stages.peak_bytes(in_layers) for in_layers in (True, False))
        self._room = usable(limit)
        size = next(model.parameters()).element_size()
        table = model.get_input_embeddings().weight
        vocabulary, hidden = table.shape
        shapes = [p.shape for p in model.parameters() if p.ndim > 1 and vocabulary not in p.shape]
        widest = max(max(shape[-2:]) for shape in shapes)
        has_experts = any(len(shape) == 3 and shape[1] > 1 for shape in shapes)
        modules = sum(1 for _ in model.modules())
        # All of these are bytes for each token.
        # A module has about two tensors, of which a CPU finds half to be repeats at once.
        self._rows = (1 if device.type == "cpu" else 2) * modules * ROW.itemsize
        self._between_layers = hidden * size * (10 if has_experts else 4)
        self._in_layer = (4 * widest + 8 * hidden) * max(size, 4)
        # Capping or scaling the logits makes copies of them.
        is_scaled = any("logit" in key and value for key, value in vars(config).items())
        self._logits = vocabulary * (3 * size if is_scaled else size) * 9 // 8
        self._has_logits = model.get_output_embeddings() is not None
        # Bytes for each pair of tokens: a mask, and the scores where attention is not fused.
        heads = getattr(config, "num_attention_heads", 1)
        # torch has no fused kernel for values of another width than the keys.
        is_fused = config._attn_implementation != "eager" and not hasattr(config, "v_head_dim")
        self._mask: int = 2 if is_fused else 2 * size
        self._scores: int = size if is_fused else 3 * 4 * heads

    def longest(self, most: int) -> int:
        """The longest sequence, up to `most` tokens, that fits."""
        while most > 1 and not self._fits([_alone(most, 1)], _FEWEST_RECORDED):
            most = most * 7 // 8
        return most

    def require(self, length: int) -> None:
        if self.longest(length) < length:
            needed = self._need([_alone(length, 1)], _FEWEST_RECORDED)
            enough = min(2.5 * needed, 1.5 * needed + _LIBRARY_BYTES)
            raise ReplayError(
                f"A layer's weights and a sequence of {length:,} tokens need more than "
                f"--max-memory {format_size(self._limit)}. "
                f"Raise it to about {format_size(enough)}."
            )

    def rounds(self, sequences: list[Sequence]) -> list[Round]:
        rounds: list[Round] = []
        for batch in self._batches(sequences):
            if not self._fits([batch]):
                rounds.append(self._reduced(batch))
            elif found := next((r for r in rounds if self._has_room(r, batch)), None):
                found.batches.append(batch)
            else:
                rounds.append(Round([batch]))
        return rounds

    def _has_room(self, planned: Round, batch: Batch) -> bool:
        return not planned.recorded and self._fits([*planned.batches, batch])

    def _batches(self, sequences: list[Sequence]) -> Iterator[Batch]:
        members: list[Sequence] = []
        for sequence in sorted(
            sequences, key=lambda each: (each.adapter, each.causal, -len(each.ids))
        ):
            if members and not self._can_join(members, sequence):
                yield _batch(members)
                members = []
            members.append(sequence)
        if members:
            yield _batch(members)

    def _can_join(self, members: list[Sequence], sequence: Sequence) -> bool:
        """Only causal sequences are padded, since their tokens cannot see what follows them."""
        joined = _batch([*members, sequence])
        fill = _LEAST_FILL if sequence.causal else 1
        is_alike = (
            sequence.causal == members[0].causal and len(sequence.ids) >= fill * joined.length
        )
        is_small = joined.tokens <= min(_BATCH_TOKENS, _BATCH_ROWS * ROW.itemsize // self._rows)
        is_alike &= sequence.adapter == members[0].adapter
        return is_alike and is_small and self._fits([joined, joined])

    def _reduced(self, batch: Batch) -> Round:
        """A sequence too large to record in full keeps fewer logits, or fewer tokens' rows."""
        self.require(batch.length)
        recorded = batch.length
        while not self._fits([batch], recorded):
            can_thin = recorded > _FEWEST_RECORDED
            if batch.logits > 1 and (batch.logits * self._logits > self._room // 3 or not can_thin):
                batch.logits = batch.logits * 7 // 8
            else:
                recorded = max(recorded * 7 // 8, _FEWEST_RECORDED)
        return Round([batch], recorded if recorded < batch.length else 0)

    def _fits(self, batches: list[Batch], recorded: int = 0) -> bool:
        return self._need(batches, recorded) <= self._room

    def _need(self, batches: list[Batch], recorded: int = 0) -> int:
        """Every pass holds its state while one at a time works on a layer, or on its end."""
        held = working = 0
        for batch in batches:
            pairs = batch.tokens * batch.length
            rows = min(batch.tokens, recorded or batch.tokens) * self._rows
            in_layer = batch.tokens * self._in_layer
            logits = len(batch.sequences) * batch.logits * self._logits * self._has_logits
            held += batch.tokens * self._between_layers + pairs * self._mask + rows
            held += in_layer * self._is_fine
            # A finished pass is copied several times on its way to the disk.
            in_work = in_layer * (not self._is_fine) + pairs * self._scores
            at_end = max(logits + rows, 9 * rows // 2)
            working = max(working, self._layer + in_work, self._head + at_end)
        return held + working


def _batch(sequences: list[Sequence]) -> Batch:
    return Batch(sequences, len(sequences[0].ids) - min(each.first_logits for each in sequences))


def _alone(length: int, logits: int) -> Batch:
    return Batch([Sequence((0,) * length, length - logits)], logits)


def usable(limit: int) -> int:
    """The part of a limit that weights, activations and recorded rows may take."""
    return int(limit * (1 - _RESERVE)) - min(_LIBRARY_BYTES, limit // 2)


def default_limit(device: torch.device) -> int:
    """Half of what is free on the host, in its container, and on the device."""
    free = [psutil.virtual_memory().available]
    for group, limit, used in (("", "max", "anon"), ("memory", "limit_in_bytes", "total_rss")):
        folder = Path("/sys/fs/cgroup", group)
        with suppress(OSError, ValueError, KeyError):  # there is no such file, or it says "max"
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            free.append(int((folder / f"memory.{limit}").read_text()) - int(stat[used]))
    if device.type == "cuda":
        free.append(torch.cuda.mem_get_info(device)[0])
    return int(min(free)) // 2


class Allocator:
    """Keeps glibc from holding more freed memory than the limit allows, or from returning each
    layer's memory to the system where there is plenty. Other C libraries are left alone."""

    def __init__(self, limit: int) -> None:
        self._limit, self._process = limit, psutil.Process()
        self._threshold = self._process.memory_info().rss + limit // 2
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

    def __enter__(self) -> None:
        self._tune(self._limit)
        if self._libc:
            self._libc.malloc_trim(0)  # what reading the run, or the last round, left behind

    def __exit__(self, *_: object) -> None:
        """glibc cannot tell the earlier values. These are the ones that it would grow to."""
        self._tune(2 << 30, mapped=32 << 20)

    def trim(self) -> None:
        if self._libc and self._process.memory_info().rss > self._threshold:
            self._libc.malloc_trim(0)

    def _tune(self, limit: int, mapped: int = 128 << 10) -> None:
        if self._libc:
            self._libc.mallopt(_MMAP_THRESHOLD, min(max(limit // 256, mapped), 32 << 20))
            self._libc.mallopt(_TRIM_THRESHOLD, min(limit // 32, 512 << 20))
