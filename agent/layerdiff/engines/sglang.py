"""SGLang: its worker is handed the requests, and calls the model's `forward` directly."""

import functools
import sys
import threading
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from layerdiff.capture.hooks import passes
from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.model.adapter import Adapter, Feed
from layerdiff.capture.model.inspection import defines
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.packed import (
    Histories,
    History,
    PackedFeed,
    Span,
    feed_without_requests,
    unknown,
)
from layerdiff.engines.watching import Engine, Watching, comes_from
from layerdiff_core.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from layerdiff.capture.model.models import Model

FIX = (
    "Start SGLang with --disable-decode-cuda-graph --disable-prefill-cuda-graph, and without "
    "--enable-torch-compile, to record every layer."
)
HEALTH_CHECK = "HEALTH_CHECK"


class Progress(threading.local):
    root: Module | None = None
    requests: list[Any] | None = None


class SglangAdapter(Adapter):
    name = "SGLang"

    def __init__(self) -> None:
        self._engine = Engine(self.name, "sglang", "1.0", "fewer tokens can be compared")
        self._progress = Progress()
        self._histories = Histories()
        self._has_worker = False

    def watch(self) -> None:
        self._engine.watch(
            "sglang.srt.managers.tp_worker",
            "TpModelWorker",
            __init__=self._created,
            forward_batch_generation=self._running,
            forward_batch_embedding=self._running,
        )

    def claims(self, module: Module) -> bool:
        if not comes_from("sglang", module):
            return False
        # With no engine running, one of SGLang's layers is a module like any other.
        if not self._has_worker and "sglang.srt.managers.scheduler" in sys.modules:
            self._engine.give_up("its worker was not found")
        return self._has_worker and self._engine.understood

    def root_of(self, module: Module) -> Module | None:
        return module if module is self._progress.root else None

    def records(self, module: Module) -> bool:
        # Such a layer returns its MLP's output, and leaves the residual in the batch object.
        return not defines(module, "ffn_boundary")

    def feed(
        self, model: "Model", module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Feed | None:
        requests = self._progress.requests
        if module is not model.root or not requests:
            return None
        ids, positions, batch = args[:3]
        if self._engine.understood:
            try:
                spans = self._spans(requests, batch)
                if not any(span.history for span in spans):
                    return None
                feed = PackedFeed(spans, ids, positions)
                vocabulary = getattr(getattr(module, "logits_processor", None), "vocab_size", 0)
                feed.grid = feed.grid._replace(last_logits=(len(spans), vocabulary))
                return feed
            except Exception as error:
                pass_on_interrupt(error)
                self._engine.give_up(repr(error))
        return feed_without_requests(ids, positions)

    def _spans(self, requests: list[Any], batch: Any) -> list[Span]:
        mode = batch.forward_mode.name
        if mode not in ("EXTEND", "MIXED", "DECODE"):
            report_unseen(
                f"SGLang's {mode} steps are not recorded.",
                "Start SGLang without --speculative-algorithm or --dllm-algorithm to record them.",
            )
            return []
        lengths = [1] * len(requests) if mode == "DECODE" else batch.extend_seq_lens_cpu
        return [
            Span(None, length)
            if request.rid.startswith(HEALTH_CHECK)
            else Span(self._histories.of(request, _history), length)
            for request, length in zip(requests, lengths, strict=False)  # lengths may be padded
        ]

    def _created(self, *_: Any, **__: Any) -> Watching:
        guard.keep_out()  # it captures its compiled graphs as CUDA graphs
        self._has_worker = True
        yield

    def _running(self, worker: Any, batch: Any = None, *_: Any, **__: Any) -> Watching:
        runner, self._has_worker = worker.model_runner, True
        if runner.is_draft_worker:
            yield
            return
        if batch is None:
            report_unseen(
                "SGLang's speculative steps are not recorded.",
                "Start SGLang without --speculative-algorithm to record them.",
            )
        _record_forward(runner.model)
        self._progress.root, self._progress.requests = runner.model, getattr(batch, "reqs", None)
        result = yield
        self._progress.root = self._progress.requests = None
        if getattr(result, "can_run_cuda_graph", False):
            report_unseen("SGLang replays graphs, and the layers in them are not recorded.", FIX)


def _history(request: Any) -> History:
    # An image needs no condition: the ids that stand in for it are made from its hash.
    conditions = ["lora", request.lora_id] if request.lora_id else []
    if request.input_embeds is not None:
        conditions.append(unknown())
    return History(request.rid, request.origin_input_ids[:], *conditions)


def _record_forward(root: Module) -> None:
    """Done at the first request, so that SGLang's graph capture has seen the plain model."""
    forward = root.forward
    if getattr(forward, "_layerdiff_pass", False):
        return

    @functools.wraps(forward)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        return passes.run_pass(root, forward, args, kwargs)

    recorded._layerdiff_pass = True  # type: ignore[attr-defined]
    root.forward = recorded
