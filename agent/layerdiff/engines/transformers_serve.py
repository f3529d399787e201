"""`transformers serve`, and continuous batching wherever else Hugging Face runs it."""

import threading
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from layerdiff.capture.model.adapter import CapturedCall, Continuation, Feed, Keep, Tokens, TopCall
from layerdiff.capture.state.weak import ByIdentity
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.default import DefaultAdapter
from layerdiff.engines.packed import History, PackedFeed, Span, feed_without_requests
from layerdiff.engines.patches import FIRST_BATCHED_CHUNK_ONLY, TRANSFORMERS
from layerdiff.engines.watching import Engine, Watching
from layerdiff_core.interrupts import pass_on_interrupt

WARM_UP = "__warmup_"


class Progress(threading.local):
    request: str | None = None  # what the server is passing to `generate`
    batch: list[Any] | None = None  # what continuous batching has scheduled
    fed = False


class RequestFeed(Feed):
    """An ordinary pass, all of whose sequences belong to one request."""

    def __init__(self, feed: Feed, request: str) -> None:
        self.grid = feed.grid
        self._feed, self._request = feed, request

    def finish(self, output: object) -> None:
        self._feed.finish(output)

    def guess(self) -> Tokens:
        return self._feed.guess()

    def resolve(self) -> Tokens:
        tokens = self._feed.tokens
        tokens.requests = (self._request,) * (int(tokens.table["sequence"].max(initial=0)) + 1)
        return tokens


class TransformersAdapter(DefaultAdapter):
    """One model can be called directly and by the batcher, so other calls go to the default."""

    name = TRANSFORMERS.name

    def __init__(self) -> None:
        super().__init__()
        self._engine = Engine(TRANSFORMERS, self)
        self._progress = Progress()
        self._histories = ByIdentity[History]()

    def watch(self) -> None:
        self._engine.apply()

    def claims(self, module: Module) -> bool:
        return hasattr(type(module), "init_continuous_batching")

    def feed(self, call: TopCall) -> Feed | Continuation | None:
        cache = type(call.kwargs.get("cache")).__name__
        if cache == "HookedDummyCache":  # a pass that sizes the real cache
            return None
        if call.is_root and (self._progress.batch or cache == "PagedAttentionCache"):
            return self.batch_feed(call.kwargs["input_ids"], call.kwargs["position_ids"])
        feed = super().feed(call)
        if isinstance(feed, Feed) and self._progress.request is not None:
            return RequestFeed(feed, self._progress.request)
        return feed

    def capture(self, call: TopCall, keep: Keep) -> CapturedCall | Continuation | None:
        if call.is_root and self._progress.batch is not None:
            ids, positions = keep(call.kwargs["input_ids"]), keep(call.kwargs["position_ids"])
            return CapturedCall(partial(self.batch_feed, ids, positions, late=True))
        return super().capture(call, keep)

    def batch_feed(self, ids: Tensor, positions: Tensor, late: bool = False) -> Feed | None:
        self._progress.fed = True
        if self._progress.batch is None:
            self._engine.lose_now(FIRST_BATCHED_CHUNK_ONLY, "its batch was not found")
        elif _is_warm_up(self._progress.batch):
            return None
        else:
            self._engine.report()
            try:
                entries = [entry for entry in self._progress.batch if entry.query_length]
                spans = [
                    Span(self._histories.of(e.state, _history), e.query_length) for e in entries
                ]
                feed = PackedFeed(spans, ids, positions, late=late)
                # An unfinished prefill gets no row of logits, and the spare rows come last.
                feed.scored = [n for n, entry in enumerate(entries) if entry.has_new_token]
                return feed
            except Exception as error:
                pass_on_interrupt(error)
                self._engine.lose_now(FIRST_BATCHED_CHUNK_ONLY, error)
        self._engine.report()
        return None if late else feed_without_requests(ids, positions)

    # The watchers that `patches.TRANSFORMERS` names.

    def computing(self, runner: Any, *_: Any, **__: Any) -> Watching:
        source = runner.inputs_and_outputs
        if hasattr(source, "io_pairs"):  # it prepares one batch while another runs
            source = source.io_pairs[source.current_pair].host_io
        batch = source.requests_in_batch
        is_real = not _is_warm_up(batch)
        self._progress.batch, self._progress.fed = batch, False
        yield
        self._progress.batch = None
        if is_real and runner.pad_inputs and not self._progress.fed:
            report_unseen(
                "Continuous batching runs compiled code, which is not recorded.",
                "Start it without --compile to record every step.",
            )

    def serving(self, runner: Any) -> Watching:
        take = runner.queue.get

        def take_and_note(*args: Any, **kwargs: Any) -> Any:
            item = take(*args, **kwargs)
            self._progress.request = str(item[0]) if isinstance(item, tuple) and item else None
            return item

        runner.queue.get = take_and_note
        yield


def _is_warm_up(batch: list[Any]) -> bool:
    return all(entry.state.request_id.startswith(WARM_UP) for entry in batch)


def _history(state: Any) -> History:
    return History(state.request_id, state.initial_tokens)
