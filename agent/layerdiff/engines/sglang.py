"""SGLang: its worker is handed the requests, and calls the model's `forward` directly.

`patches.SGLANG` lists the hooks.
"""

import functools
import os
import sys
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from layerdiff.capture.hooks import passes
from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.hooks.graphs import replaying
from layerdiff.capture.hooks.graphs.watch import cuda_graphs
from layerdiff.capture.model.adapter import Adapter, CapturedCall, Feed, Keep, TopCall
from layerdiff.capture.model.inspection import defines, peek
from layerdiff.capture.state.weak import ByIdentity
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.packed import (
    History,
    PackedFeed,
    Span,
    adapter_condition,
    feed_without_requests,
    is_encoder,
    note_sampling,
    unknown,
)
from layerdiff.engines.patches import NO_REQUESTS, NO_STAGE, SGLANG
from layerdiff.engines.watching import Engine, Watching, WeightReads, comes_from
from layerdiff_core.config.typed_text import as_switch
from layerdiff_core.interrupts import pass_on_interrupt

MODES = ("EXTEND", "MIXED", "DECODE")
HEALTH_CHECK = "HEALTH_CHECK"


class Progress(threading.local):
    root: Module | None = None
    requests: list[Any] | None = None
    batch: Any = None  # what the runner was handed
    runner: Any = None
    fed = False


class SglangAdapter(Adapter):
    name = SGLANG.name
    replays_are_work = False

    def __init__(self) -> None:
        self._engine = Engine(SGLANG, self)
        self._weight_reads = WeightReads()
        self._progress = Progress()
        self._histories = ByIdentity[History]()
        self._has_worker = False
        self._roots = ByIdentity[bool]()  # whether each is an encoder

    def watch(self) -> None:
        self._engine.apply()

    def claims(self, module: Module) -> bool:
        if not comes_from("sglang", module):
            return False
        # With no engine running, one of SGLang's layers is a module like any other.
        if not self._has_worker and "sglang.srt.managers.scheduler" in sys.modules:
            self._engine.lose("its model is read as a plain one", "its worker was not found")
            self._engine.report()
        return self._has_worker

    def root_of(self, module: Module) -> Module | None:
        return module if self._roots.get(module) is not None else None

    def records(self, module: Module) -> bool:
        # Such a layer returns its MLP's output, and leaves the residual in the batch object.
        return not defines(module, "ffn_boundary")

    def feed(self, call: TopCall) -> Feed | None:
        return self.step_feed(*call.args[:3]) if call.is_root else None

    def capture(self, call: TopCall, keep: Keep) -> CapturedCall | None:
        if not call.is_root:
            return None
        # The graph may work out its own ids from the step before, so they are copied in it.
        ids, positions = keep(call.args[0]), keep(call.args[1])
        feed = functools.partial(self.step_feed, ids, positions, None, late=True)
        return CapturedCall(feed, is_rehearsal=True)

    def step_feed(
        self, ids: Tensor, positions: Tensor, batch: Any, late: bool = False
    ) -> Feed | None:
        progress = self._progress
        if progress.requests and progress.root is not None:
            progress.fed = True
            try:
                spans = self._spans(progress.requests, batch or progress.batch)
                if not any(span.history for span in spans):
                    return None
                encodes = bool(self._roots.get(progress.root))
                feed = PackedFeed(spans, ids, positions, None, encodes, late)
                vocabulary = peek(peek(progress.root, "logits_processor"), "vocab_size", 0)
                feed.grid = feed.grid._replace(last_logits=(len(spans), vocabulary))
                return feed
            except Exception as error:
                pass_on_interrupt(error)
                self._engine.lose_now(NO_REQUESTS, error)
        elif not self._engine.has_lost(NO_REQUESTS):
            return None  # a warm-up
        self._engine.report()
        return None if late else feed_without_requests(ids, positions)

    def _spans(self, requests: list[Any], batch: Any) -> list[Span]:
        mode = batch.forward_mode.name
        if mode not in MODES:
            report_unseen(
                f"SGLang's {mode} steps are not recorded.",
                "Start SGLang without --speculative-algorithm or --dllm-algorithm to record them.",
            )
            return []
        if mode == "DECODE":
            sizes = [
                (1, len(each.origin_input_ids) + len(each.output_ids) - 1) for each in requests
            ]
        else:  # these lists may be padded
            sizes = list(zip(batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu, strict=False))
        history = functools.partial(_history, self._progress.runner)
        return [
            Span(
                None if each.rid.startswith(HEALTH_CHECK) else self._histories.of(each, history),
                *size,
            )
            for each, size in zip(requests, sizes, strict=False)
        ]

    # The watchers that the table names.

    def loading(self, runner: Any, *_: Any, **__: Any) -> Watching:
        yield
        if runner.is_draft_worker:
            return
        self._roots.set(runner.model, is_encoder(runner.model))
        _record_forward(runner.model)
        passes.model_of(runner.model)  # its prefill graphs hold only the body, which it calls alone
        if peek(runner.server_args, "enable_torch_compile"):
            self._engine.leave_out(
                "Layers that SGLang compiles are not recorded.",
                "Start it without --enable-torch-compile to record them.",
                blocks=False,
            )
        if runner.device == "cuda":
            with self._engine.risking(NO_STAGE, blocks=False):
                cuda_graphs().reserve()
            report_shared_graphs()

    def releasing_weights(self, *_: Any, **__: Any) -> Watching:
        self._weight_reads.finish()
        yield

    def forwarding(self, runner: Any, forward_batch: Any, *_: Any, **__: Any) -> Watching:
        self._progress.batch = forward_batch
        yield
        self._progress.batch = None

    def created(self, worker: Any, *_: Any, **__: Any) -> Watching:
        guard.keep_out()  # it captures its compiled graphs as CUDA graphs
        self._has_worker = True
        self._engine.follow(worker)
        yield

    def running(self, worker: Any, batch: Any = None, *_: Any, **__: Any) -> Watching:
        runner, self._has_worker = worker.model_runner, True
        if runner.is_draft_worker:
            yield
            return
        if batch is None:
            report_unseen(
                "SGLang's speculative steps are not recorded.",
                "Start SGLang without --speculative-algorithm to record them.",
            )
        progress = self._progress
        progress.runner, progress.root, progress.fed = runner, runner.model, False
        progress.requests = getattr(batch, "reqs", None)
        yield
        requests = progress.requests
        progress.runner = progress.root = progress.requests = None
        replaying.abandon()
        if requests and not progress.fed and batch.forward_mode.name in MODES:
            report_unseen(
                "Some of SGLang's steps are not recorded: they bypass the model's own call, as "
                "context-parallel prefill does.",
                "Start SGLang without context parallelism, and without graphs, to record them.",
            )
        self._engine.report()
        can_sleep = peek(runner.server_args, "enable_memory_saver", True)
        if can_sleep and not self._engine.has("releasing_weights"):
            self._weight_reads.finish_if_new()


def report_shared_graphs() -> None:
    """SGLang then launches its graphs through the driver, where no replay is seen."""
    if as_switch(os.environ.get("SGLANG_ENABLE_CUDA_GRAPH_DEDUP", "")):
        report_unseen(
            "Layers in SGLang's deduplicated CUDA graphs are not recorded.",
            "Unset SGLANG_ENABLE_CUDA_GRAPH_DEDUP to record them.",
        )


def _history(runner: Any, request: Any) -> History:
    # An image needs no condition: the ids that stand in for it are made from its hash.
    conditions = []
    if request.lora_id:  # the id is new at each launch
        lora = runner.lora_manager.lora_refs[request.lora_id]
        conditions = adapter_condition(lora.lora_name, lora.lora_path)
    if request.input_embeds is not None:
        conditions.append(unknown())
    history = History(request.rid, request.origin_input_ids[:], *conditions)
    history.decoding = note_sampling(request.sampling_params)
    return history


def _record_forward(root: Module) -> None:
    forward = root.forward
    if getattr(forward, "_layerdiff_pass", False):
        return

    @functools.wraps(forward)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        return passes.run_pass(root, forward, args, kwargs)

    recorded._layerdiff_pass = True  # type: ignore[attr-defined]
    root.forward = recorded
