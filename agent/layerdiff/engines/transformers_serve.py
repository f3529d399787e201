"""`transformers serve`, and continuous batching wherever else Hugging Face runs it."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from layerdiff.capture.model.adapter import CapturedCall, Continuation, Feed, Tokens
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.default import DefaultAdapter
from layerdiff.engines.packed import Histories, History, PackedFeed, Span, feed_without_requests
from layerdiff.engines.watching import Engine, Watching
from layerdiff_core.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from layerdiff.capture.model.models import Model

WARM_UP = "__warmup_"


class Progress(threading.local):
    request: str | None = None  # what the server is passing to `generate`
    batch: list[Any] | None = None  # what continuous batching has scheduled
    fed = False


class CapturedBatch(NamedTuple):
    adapter: "TransformersAdapter"
    ids: Tensor
    positions: Tensor
    is_rehearsal: bool = False

    def feed(self) -> Feed | None:
        return self.adapter.batch_feed(self.ids, self.positions, late=True)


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

    name = "transformers"

    def __init__(self) -> None:
        super().__init__()
        self._engine = Engine(
            self.name,
            "transformers",
            "5.27",
            "only the first chunk of each batched prompt is named",
        )
        self._progress = Progress()
        self._histories = Histories()

    def watch(self) -> None:
        batching = "transformers.generation.continuous_batching.model_runner"
        self._engine.watch(batching, "ModelRunner", compute_batch=self._computing)
        # Only request ids depend on this one, so it is no loss to compare without it.
        server = Engine("transformers serve", "transformers", "5.27", "requests carry no ids")
        server.watch(
            "transformers.cli.serving.utils", "GenerateRunner", _process_requests=self._serving
        )

    def claims(self, module: Module) -> bool:
        return hasattr(type(module), "init_continuous_batching")

    def feed(
        self, model: "Model", module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Feed | Continuation | None:
        cache = type(kwargs.get("cache")).__name__
        if cache == "HookedDummyCache":  # a pass that sizes the real cache
            return None
        if module is model.root and (self._progress.batch or cache == "PagedAttentionCache"):
            return self.batch_feed(kwargs["input_ids"], kwargs["position_ids"])
        feed = super().feed(model, module, args, kwargs)
        if isinstance(feed, Feed) and self._progress.request is not None:
            return RequestFeed(feed, self._progress.request)
        return feed

    def capture(
        self,
        model: "Model",
        module: Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        keep: Callable[[Tensor], Tensor],
    ) -> CapturedCall | Continuation | None:
        if module is model.root and self._progress.batch is not None:
            return CapturedBatch(self, keep(kwargs["input_ids"]), keep(kwargs["position_ids"]))
        return super().capture(model, module, args, kwargs, keep)

    def batch_feed(self, ids: Tensor, positions: Tensor, late: bool = False) -> Feed | None:
        self._progress.fed = True
        if self._progress.batch is None:
            self._engine.give_up("its batch was not found")
        elif _is_warm_up(self._progress.batch):
            return None
        elif self._engine.understood:
            try:
                spans = [
                    Span(self._histories.of(entry.state, _history), entry.query_length)
                    for entry in self._progress.batch
                    if entry.query_length
                ]
                return PackedFeed(spans, ids, positions, late=late)
            except Exception as error:
                pass_on_interrupt(error)
                self._engine.give_up(repr(error))
        return None if late else feed_without_requests(ids, positions)

    def _computing(self, runner: Any, *_: Any, **__: Any) -> Watching:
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

    def _serving(self, runner: Any) -> Watching:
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
