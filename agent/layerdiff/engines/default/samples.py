"""Float inputs, such as images and embeddings. They condition rows but cannot name them."""

from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.capture.model.adapter import Feed, HostCopy, Tokens
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.state import control
from layerdiff.capture.state.sampling import is_sampled
from layerdiff.kernels import Batch
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TOKEN
from layerdiff_core.rows import BUCKETS, Rows

Sketches = NDArray[np.float32]


class Summaries:
    """Tensors cut into a given number of rows each, summarized without waiting."""

    def __init__(self, *parts: tuple[Tensor, int]) -> None:
        self._batch = Batch()
        self._rows: list[Rows] | None = None
        self._counts = [count for _, count in parts]
        for tensor, count in parts:
            HostCopy.saw_device |= not tensor.is_cpu
            self._batch.add(tensor, tensor.numel() * (1 + tensor.is_complex()) // count)
        self._batch.seal()

    @property
    def rows(self) -> list[Rows]:
        if self._rows is None:
            self._rows = np.split(self._batch.collect()[0], np.cumsum(self._counts))[:-1]
        return self._rows


def summarize_samples(tensors: list[Tensor], batch: int) -> Summaries:
    """One row for each sample, or one for all where a tensor has no batch dimension."""
    return Summaries(*((t, batch if t.shape[:1] == (batch,) else 1) for t in tensors))


def patch_count(tensors: list[Tensor]) -> int:
    """The rows of a flat list of patches, which comes with a table of each image's sizes. Or 0."""
    floats = [t for t in tensors if t.is_floating_point()]
    sizes = [len(t) for t in tensors if not t.is_floating_point() and t.shape[1:] in ((2,), (3,))]
    is_flat = floats and sizes and floats[0].ndim in (2, 4) and len(floats[0]) >= 4 * min(sizes)
    return len(floats[0]) if is_flat else 0


def sample_sketches(summaries: Summaries, batch: int) -> Sketches:
    sketches = np.zeros((batch, BUCKETS), np.float32)
    for number, rows in enumerate(summaries.rows):
        sketches += np.roll(rows["buckets"], number, axis=1).repeat(batch // len(rows), axis=0)
    return sketches


def sequence_sketch(buckets: Sketches) -> Sketches:
    """One sketch for a sequence of rows, which changes with their order."""
    draws = np.array(chain_names(seed_name("order"), range(len(buckets))), np.uint64)
    sketch: Sketches = ((draws / 2.0**63 - 1) @ buckets).astype(np.float32)
    return sketch


class SampleFeed(Feed):
    """A call with no token ids. Its anonymous tokens follow from the tensors that it makes."""

    def __init__(self, tensors: list[Tensor], step: int) -> None:
        first = next((tensor for tensor in tensors if tensor.ndim > 1), None)
        batch = 1 if first is None else first.shape[0]
        if patches := patch_count(tensors):  # they are one sample, as they are inside a text model
            batch, tensors = 1, [tensor for tensor in tensors if tensor.is_floating_point()]
        self.grid = Grid(batch, 0, samples=True, patches=patches)
        self.inputs = summarize_samples(tensors, batch)
        self.is_idle = not is_sampled([step], control.current().sample)  # it has no prompt to go by

    def finish(self, output: object) -> None:
        remember_encoding(self, output)

    def resolve(self) -> Tokens:
        return Tokens(np.zeros(0, TOKEN), conditions=sample_sketches(self.inputs, self.grid.batch))


def main_tensor(output: object) -> Tensor | None:
    if isinstance(output, dict):
        output = tuple(output.values())
    while isinstance(output, (tuple, list)) and output:
        output = output[0]
    return output if isinstance(output, torch.Tensor) and output.numel() else None


# Recent results of encoders and of lone embedding tables. They come back as another call's
# input, perhaps repeated for beams or joined with others, so they are known by their hashes.
encodings: deque[tuple[Feed, Summaries]] = deque(maxlen=32)
embeddings: deque[tuple[Feed, Summaries]] = deque(maxlen=4)


def remember_encoding(feed: Feed, output: object) -> None:
    tensor = main_tensor(output)
    if tensor is not None and tensor.ndim == 3 and len(tensor) == feed.grid.batch:
        encodings.append((feed, Summaries((tensor, feed.grid.batch))))


def remember_embedding(feed: Feed, output: object) -> None:
    if (tensor := main_tensor(output)) is not None:
        embeddings.append((feed, Summaries((tensor, feed.grid.batch * feed.grid.length))))


def find_encodings(
    hashes: NDArray[np.uint64], recent: list[tuple[Feed, Summaries]]
) -> list[tuple[Feed, int] | None]:
    """For each row of a decoder's batch: the encoder's pass, and its row there."""
    found: list[tuple[Feed, int] | None] = [None] * len(hashes)
    for feed, summaries in reversed(recent):
        known = summaries.rows[0]["hash"]
        for row, value in enumerate(hashes):
            if found[row] is None and len(equal := np.flatnonzero(known == value)):
                expected = row * len(known) // len(hashes)  # a dead encoder's rows are all equal
                found[row] = feed, expected if expected in equal else int(equal[0])
        if all(found):
            break
    return found


def find_ids(hashes: NDArray[np.uint64], recent: list[tuple[Feed, Summaries]]) -> NDArray[np.int64]:
    """The id behind each embedded row, or -1."""
    ids: dict[int, int] = {}
    for feed, summaries in recent:
        values = summaries.rows[0]["hash"].tolist()
        ids.update(zip(values, feed.tokens.table["id"].tolist(), strict=True))
    return np.array([ids.get(value, -1) for value in hashes.tolist()], np.int64)
