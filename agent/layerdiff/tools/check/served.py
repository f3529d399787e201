"""The requests that an engine was recorded serving, and which of them were the check's."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from layerdiff.tools.check.api import Answer, Request, Wave
from layerdiff.tools.check.errors import CheckError
from layerdiff.tools.replay.plan import HASHED, Chunk, chunks_by_sequence
from layerdiff_analysis.align.occurrences import TokenOccurrence
from layerdiff_core.events import ModelDescription
from layerdiff_core.format.frame import Frame
from layerdiff_core.records import UNMAPPED, Pass, TokenFlag

_ALIKE = 0.6  # the share of a prompt's pairs of tokens that a differently tokenized copy keeps
_SHORTEST_MESSAGE = 8  # tokens
_RUN_AHEAD = 16  # tokens that an engine may feed beyond the answer, as drafts or an added start

StepKey = tuple[str, int, int]  # stream, step and sequence


class Step(NamedTuple):
    """One request's part in one forward pass."""

    number: int  # the pass's, in its process
    start: int
    tokens: int
    slot: int
    batch: int  # requests in the pass
    is_decode: bool
    is_mixed: bool  # the pass has both prefill and decode


class Logits(NamedTuple):
    top: np.void  # TOP
    dtype: str
    step: Step


@dataclass(eq=False)
class Served:
    """One request as one process saw it."""

    stream: str
    id: str
    cached: int  # tokens that came from the prefix cache
    ids: list[int]
    names: dict[int, int] = field(default_factory=dict)  # by position
    steps: list[Step] = field(default_factory=list)
    logits: dict[int, Logits] = field(default_factory=dict)  # by position
    exchange: "Exchange | None" = None


class Row(NamedTuple):
    """One token of a request, in the step that computed it."""

    served: Served
    step: Step
    position: int


@dataclass(eq=False)
class Exchange:
    """One prompt that the check sent, with its answer."""

    request: Request
    ids: list[int]  # as the checkpoint tokenizes it
    answer: Answer
    waves: list[Wave]  # all that must be sent to repeat it; its own wave is the last
    cost: int  # the tokens of those waves
    served: list[Served] = field(default_factory=list)  # one for each rank

    @property
    def is_recorded(self) -> bool:
        """Up to the last token that was fed."""
        fed = len(self.ids) + (self.answer.tokens or 1) - 1
        return any(len(each.ids) >= fed for each in self.served)


class Traffic:
    """Both sides of the conversation. Frames must come in each stream's order."""

    def __init__(self, root: str | None) -> None:
        self.exchanges: list[Exchange] = []
        self.served: list[Served] = []
        self.steps: dict[StepKey, tuple[Served, Step]] = {}
        self.models: dict[str, ModelDescription] = {}
        self.root = root
        self._open: dict[tuple[str, str | int], Served] = {}

    def add(self, frames: Iterable[Frame]) -> None:
        passes = []
        for frame in frames:
            described = (e for e in frame.events if isinstance(e, ModelDescription))
            self.models |= {each.root: each for each in described if each.modules}
            passes += [(frame.stream.id, item) for item in frame.passes if item.root]
        if self.root is None and passes:  # a draft model, or an image tower, is the smaller one
            self.root = max(passes, key=lambda each: len(each[1].layout.calls))[1].root
        for stream, item in passes:
            if item.root == self.root:
                self._add_pass(stream, item)

    def match(self) -> None:
        """Pair the exchanges with what was recorded. Copies of a prompt are paired in order."""
        for each in self.served:
            each.exchange = None
        for exchange in self.exchanges:
            exchange.served = []
        for test in (_has_id_and_prompt, _has_prompt, _has_id, _is_alike, _has_message):
            for exchange in (each for each in self.exchanges if not each.served):
                free = [each for each in self.served if each.exchange is None]
                if first := next((each for each in free if test(exchange, each)), None):
                    ranks = (e for e in free if e.id == first.id != "" and e.stream != first.stream)
                    exchange.served = [first, *(e for e in ranks if e.ids == first.ids)]
                    for each in exchange.served:
                        each.exchange = exchange

    def row_of(self, token: TokenOccurrence) -> Row | None:
        known = self.steps.get(
            (token.ref.frame.stream, token.ref.step, int(token.token["sequence"]))
        )
        return Row(*known, int(token.token["position"])) if known else None

    def largest_batch(self) -> tuple[int, int]:
        """Its size, and how many passes had that size."""
        sizes = Counter({key[:2]: step.batch for key, (_, step) in self.steps.items()}.values())
        return max(sizes.items(), default=(0, 0))

    def _add_pass(self, stream: str, item: Pass) -> None:
        chunks = {n: c for n, c in chunks_by_sequence(stream, item).items() if c.has_ids}
        if any(chunk.flags & TokenFlag.HASHED for chunk in chunks.values()):
            raise CheckError(f"The server's tokens cannot be replayed, because {HASHED}.")
        decodes = {n: bool(chunk.flags & TokenFlag.DECODE) for n, chunk in chunks.items()}
        schedule = item.schedule
        for sequence, chunk in chunks.items():
            # The logits may come in a pass of their own, which repeats the step's tokens.
            if (key := (stream, item.step, sequence)) in self.steps:
                continue
            if (served := self._request_of(chunk)) is None:
                continue
            step = Step(
                number=item.step,
                start=chunk.position,
                tokens=len(chunk.ids),
                slot=schedule.slots[sequence] if schedule and schedule.slots else sequence,
                batch=(schedule and schedule.batch_size) or len(chunks),
                is_decode=decodes[sequence] and bool(served.steps),
                is_mixed=len(set(decodes.values())) > 1,
            )
            served.ids[chunk.position :] = chunk.ids
            served.names.update(enumerate(chunk.names, chunk.position))
            served.steps.append(step)
            self.steps[key] = served, step
            self._open[stream, chunk.request or chunk.names[-1]] = served
        self._add_logits(stream, item)

    def _request_of(self, chunk: Chunk) -> Served | None:
        """None for a request that began before the recording did."""
        known = self._open.get((chunk.stream, chunk.request or chunk.previous))
        if known and not chunk.cached_ids:
            continues = known.names.get(chunk.position - 1) == chunk.previous
            was_preempted = not chunk.position and known.names.get(0) == chunk.names[0]
            if continues or (was_preempted and known.ids[: len(chunk.ids)] == list(chunk.ids)):
                return known
        ids = list(chunk.cached_ids)
        if len(ids) != chunk.position:
            twin = (e for e in self.served if e.names.get(chunk.position - 1) == chunk.previous)
            if (found := next(twin, None)) is None:
                return None
            ids = found.ids[: chunk.position]
        self.served.append(Served(chunk.stream, chunk.request, len(chunk.cached_ids), ids))
        return self.served[-1]

    def _add_logits(self, stream: str, item: Pass) -> None:
        for tensor, spec in enumerate(item.layout.tensors):
            if spec.logits and spec.axis != UNMAPPED and spec.placement not in ("shard", "partial"):
                rows, top = item.axes[spec.axis], item.top_of(tensor)
                for token, row in zip(item.tokens[rows >= 0], rows[rows >= 0], strict=True):
                    if known := self.steps.get((stream, item.step, int(token["sequence"]))):
                        known[0].logits[int(token["position"])] = Logits(
                            top[row], spec.dtype, known[1]
                        )


def _has_prompt(exchange: Exchange, served: Served) -> bool:
    return served.ids[: len(exchange.ids)] == exchange.ids and _has_length(exchange, served)


def _has_id(exchange: Exchange, served: Served) -> bool:
    """Engines add a prefix or a suffix to the id that the API shows."""
    return len(exchange.answer.id) >= 8 and exchange.answer.id in served.id


def _has_id_and_prompt(exchange: Exchange, served: Served) -> bool:
    return _has_id(exchange, served) and _has_prompt(exchange, served)


def _is_alike(exchange: Exchange, served: Served) -> bool:
    wanted = set(pairwise(exchange.ids))
    shared = wanted & set(pairwise(served.ids))
    return len(shared) >= _ALIKE * len(wanted) and _has_length(exchange, served)


def _has_message(exchange: Exchange, served: Served) -> bool:
    """Another chat template changes all but the message, which is a long run of equal tokens."""
    if not exchange.request.is_chat:
        return False
    matcher = SequenceMatcher(None, exchange.ids, served.ids, autojunk=False)
    return matcher.find_longest_match().size >= _SHORTEST_MESSAGE


def _has_length(exchange: Exchange, served: Served) -> bool:
    return len(served.ids) <= len(exchange.ids) + exchange.request.max_tokens + _RUN_AHEAD
