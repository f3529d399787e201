"""One scan of a run's frames: its sites, where its tokens are, and what it reported."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.read.frame_cache import FrameCache
from layerdiff_analysis.read.logprobs import LogprobReader
from layerdiff_analysis.read.mishaps import Mishaps
from layerdiff_analysis.read.requests import RequestReader
from layerdiff_analysis.read.sites import CallKey, SiteTable, Structure
from layerdiff_analysis.read.source import RunSource
from layerdiff_core.events import (
    Environment,
    Goodbye,
    GradientSummary,
    Grafting,
    Loss,
    ModelDescription,
)
from layerdiff_core.format.codec import OpenFrame
from layerdiff_core.format.frame import Frame, FrameKey, StreamInfo
from layerdiff_core.records import ContextValue, Pass, TokenFlag
from layerdiff_core.rows import STATISTICS, Rows
from layerdiff_core.schedule import Schedule


@dataclass(eq=False, slots=True)
class PassRef:
    """A pass without its rows."""

    frame: FrameKey
    index: int
    rank: int
    root: str
    step: int
    time: float | None  # in Unix seconds, on the agent's clock
    structure: Structure
    tokens: Rows
    tensors_seen: NDArray[np.intp]  # for each token, how many tensors have a row for it
    conditions: NDArray[np.float32]
    context: dict[str, ContextValue]
    requests: tuple[str, ...]
    request_names: tuple[str, ...]  # those, or names that stand in for them
    schedule: Schedule | None
    logprobs: NDArray[np.float32]  # see `LogprobReader.read`

    def request_of(self, sequence: int) -> str:
        known = sequence < len(self.request_names)
        return self.request_names[sequence] if known else f"step {self.step}, sequence {sequence}"


class RunIndex:
    def __init__(self, source: RunSource, watch: Callable[[Frame], None] | None = None) -> None:
        """`watch` sees each frame once, in order, with the `STATISTICS` of its rows."""
        self._watch = watch
        self._unwatched: dict[FrameKey, None] = {}
        self.source = source
        self.table = SiteTable()
        self.passes: list[PassRef] = []
        self.streams: dict[str, StreamInfo] = {}
        self.environment: dict[str, ContextValue] = {}
        self.models: dict[tuple[str, int], ModelDescription] = {}  # by root and rank
        self.changed_weights: dict[str, dict[str, int]] = {}  # steps, by root and path
        self.losses: list[Loss] = []
        self.mishaps = Mishaps()
        self._ended: set[str] = set()  # the streams that said goodbye
        self.thinned = 0
        self.has_gradients = self.has_whole_tensors = False
        self.grafting: Grafting | None = None
        self._logprobs, self._requests = LogprobReader(), RequestReader()
        self.scanned: set[FrameKey] = set()
        self._resumes_at: Counter[str] = Counter()  # by stream
        self._steps: dict[tuple[str, str], tuple[int, list[Structure]]] = {}
        self.frames = FrameCache(source)

    def new_keys(self) -> list[FrameKey]:
        return sorted({FrameKey(*key) for key in self.source.frame_keys()} - self.scanned)

    def scan(self) -> list[PassRef]:
        """Take in the frames that have arrived since the last scan, and return their passes."""
        known, keys = len(self.passes), self.new_keys()
        for key in keys:
            if key.stream not in self.streams:
                self.streams[key.stream] = self.frames.index(key).frame.stream
        for key in sorted(keys, key=lambda key: self.streams[key.stream].rank):
            opened = self.frames.index(key)
            frame = opened.frame
            self.has_whole_tensors |= opened.has_whole
            self._note_events(frame)
            self.passes += [self._refer(frame, index) for index in range(len(frame.passes))]
            self.scanned.add(key)
            self._resumes_at[key.stream] = max(self._resumes_at[key.stream], frame.resumes_at)
            self._unwatched[key] = None
        return self.passes[known:]

    def open(self, key: FrameKey) -> OpenFrame:
        if key in self._unwatched:
            self.catch_up(key)
        return self.frames.whole(key)

    def load(self, ref: PassRef) -> Pass:
        return self.open(ref.frame).complete(ref.index)

    def catch_up(self, last: FrameKey | None = None) -> None:
        """Show `watch` the scanned frames that it has not seen, up to `last`."""
        while self._unwatched and (last is None or last in self._unwatched):
            key = next(iter(self._unwatched))
            if self._watch:
                self._watch(self.frames.whole(key).with_rows(STATISTICS))
            del self._unwatched[key]

    @property
    def frames_lost(self) -> int:
        """Take the larger of the gaps and the reported losses, since a dropped frame gives both."""
        last: dict[str, int] = {}
        expected = [key for key in self.scanned if key.seq >= self._resumes_at[key.stream]]
        for stream, seq in expected:
            last[stream] = max(seq, last.get(stream, 0))
        gaps = sum(seq + 1 - self._resumes_at[s] for s, seq in last.items()) - len(expected)
        return max(gaps, sum(loss.frames for loss in self.losses))

    @property
    def open_streams(self) -> list[StreamInfo]:
        """The processes that are still running, or were killed."""
        return [stream for stream in self.streams.values() if stream.id not in self._ended]

    @property
    def ranks(self) -> set[int]:
        return {ref.rank for ref in self.passes}

    def model(self, root: str) -> ModelDescription | None:
        """The model's description from its lowest rank."""
        ranks = [rank for name, rank in self.models if name == root]
        return self.models[root, min(ranks)] if ranks else None

    def _note_events(self, frame: Frame) -> None:
        self.mishaps.add(frame)
        for event in frame.events:
            if isinstance(event, Environment):
                self.environment = event.values | self.environment
            elif isinstance(event, ModelDescription) and event.changed:
                self.changed_weights[event.root] = event.changed | self.changed_weights.get(
                    event.root, {}
                )
            elif isinstance(event, ModelDescription):
                # A streamed reference adds its weights in a second description, once they are read.
                known = self.models.setdefault((event.root, frame.stream.rank), event)
                known.weights = event.weights | known.weights
            elif isinstance(event, Loss):
                self.losses.append(event)
            elif isinstance(event, GradientSummary):
                self.has_gradients = True
            elif isinstance(event, Grafting):
                self.grafting = event
            elif isinstance(event, Goodbye):
                self._ended.add(frame.stream.id)

    def _refer(self, frame: Frame, index: int) -> PassRef:
        item = frame.passes[index]
        step, parts = self._steps.get((frame.stream.id, item.root), (-1, []))
        if step != item.step:
            parts = []
        # Only bare dumps are cut into several passes that continue one another.
        earlier: Counter[CallKey] = sum((p.calls for p in parts if not item.root), Counter())
        structure = self.table.structure(item.root, item.layout, earlier)
        self._steps[frame.stream.id, item.root] = item.step, [*parts, structure]

        flags = item.tokens["flags"]
        self.thinned += int(np.count_nonzero(flags & int(TokenFlag.THINNED)))
        # Count sites, not tensors. Equal tensors are stored once, and after a NaN most are equal.
        sites = np.bincount(structure.axes[structure.entries], minlength=len(item.axes))
        tensors_seen = sites @ (item.axes >= 0)
        tensors_seen[(flags & int(TokenFlag.PADDING)) != 0] = 0
        return PassRef(
            frame=frame.key,
            index=index,
            rank=frame.stream.rank,
            root=item.root,
            step=item.step,
            time=item.time,
            structure=structure,
            tokens=item.tokens.copy(),  # it may be renamed
            tensors_seen=tensors_seen,
            conditions=item.conditions,
            context=item.context,
            requests=item.requests,
            request_names=self._requests.read(frame.stream.id, item),
            schedule=item.schedule,
            logprobs=self._logprobs.read(item),
        )
