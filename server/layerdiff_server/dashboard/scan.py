"""Reading one run's frames into a sheet, a little for each request, with bounded memory."""

import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from layerdiff_analysis.health.scan import HealthScan
from layerdiff_analysis.read.requests import RequestReader
from layerdiff_analysis.read.source import RunSource
from layerdiff_analysis.tile import CellState
from layerdiff_core.events import TokenTexts
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.format.frame import Frame, FrameKey
from layerdiff_server.dashboard.grid.activations import PLANES, pass_parts
from layerdiff_server.dashboard.grid.cells import module_planes
from layerdiff_server.dashboard.grid.heatmap import Subject
from layerdiff_server.dashboard.grid.measures import Array
from layerdiff_server.dashboard.grid.sheet import STATE, Part, Sheet

# Frames of decode steps are small, and a part for each would make every heatmap slow.
_BATCH_BYTES = 16 << 20


class Spill:
    """Arrays in an unnamed temporary file. It is closed once nothing refers to them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def keep(self, part: Part) -> Part:
        places = {}
        with self._lock:
            for name in (STATE, *PLANES):
                values = part.plane(name)
                places[name] = self._file.seek(0, 2), values.nbytes, values.dtype, values.shape
                self._file.write(values.tobytes())

        def plane(name: str) -> Array:
            offset, size, dtype, shape = places[name]
            with self._lock:
                self._file.seek(offset)
                return np.frombuffer(self._file.read(size), dtype).reshape(shape)

        return replace(part, plane=plane)


class RunScan:
    def __init__(self) -> None:
        self.subject = Subject(Sheet([]))  # marks the run's first NaN or Inf
        self.unmapped: list[str] = []
        self.frames = 0
        self.revision = 0  # the run's count of frames when it was last read to its end
        self._seen: set[FrameKey] = set()
        self._parts: list[tuple[FrameKey, Part]] = []
        self._health = HealthScan()
        self._requests = RequestReader()
        self._classes: dict[str, str] = {}
        self._unmapped: set[str] = set()
        self.texts: dict[int, str] = {}
        self._spill = Spill()
        self._lock = threading.Lock()

    def advance(self, source: RunSource, seconds: float) -> float:
        """Read new frames for about this long, and give the share of all frames now read."""
        with self._lock:
            keys = sorted(source.frame_keys())
            deadline = time.monotonic() + seconds
            for batch in _batches(source, [key for key in keys if key not in self._seen]):
                self._add(batch)
                if time.monotonic() > deadline:
                    break
            if len(self._seen) > self.frames:
                self._publish()
            return self.frames / len(keys) if keys else 1.0

    def _add(self, batch: list[Frame]) -> None:
        passes = [item for frame in batch for item in frame.passes]
        found = []
        name_requests = partial(self._requests.read, batch[0].stream.id)
        for part, outputs in pass_parts(passes, batch[0].stream.rank, name_requests):
            for each in outputs:
                self._classes.update(each.classes)
                self._unmapped |= each.unmapped
            if part.modules and len(part.columns):
                found.append((batch[0].key, self._spill.keep(part)))
        self._parts += found
        for frame in batch:
            self._seen.add(frame.key)
            self._health.add(frame)
            for event in frame.events:
                if isinstance(event, TokenTexts):
                    self.texts.update(event.texts)

    def _publish(self) -> None:
        self._parts.sort(key=lambda entry: entry[0])
        subject = Subject(Sheet([part for _, part in self._parts]))
        subject.classes, subject.texts = dict(self._classes), dict(self.texts)
        first = next(iter(self._health.nonfinite.values()), None)
        if first is not None:
            columns = subject.sheet.columns
            there = (columns["step"] == first.step) & (columns["rank"] == (first.rank or 0))
            there &= (columns["position"] == first.position) | (first.position is None)
            if first.module in subject.sheet.module_index:
                broken = (
                    module_planes(subject.sheet, first.module, ())[STATE] == CellState.NONFINITE
                )
                there &= broken | ~(there & broken).any()
            if there.any():
                subject.marked, subject.marked_token = [first.module], int(there.argmax())
        self.subject, self.frames = subject, len(self._seen)
        self.unmapped = sorted(self._unmapped - set(subject.sheet.modules))


def _batches(source: RunSource, keys: list[FrameKey]) -> Iterator[list[Frame]]:
    for _, stream_keys in groupby(keys, lambda key: key.stream):
        batch, size = [], 0
        for key in stream_keys:
            data = source.read_frame(key)
            batch.append(decode_frame(data))
            size += len(data)
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch
