"""SGLang: its worker is handed the requests, and calls the model's `forward` directly."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from layerdiff.capture.hooks import passes
from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.hooks.graphs import replaying
from layerdiff.capture.hooks.graphs.watch import cuda_graphs
from layerdiff.capture.model.adapter import Adapter, CapturedCall, Feed
from layerdiff.capture.model.inspection import defines, peek
from layerdiff.capture.state.weak import ByIdentity
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.packed import (
    Histories,
    History,
    PackedFeed,
    Span,
    feed_without_requests,
    is_encoder,
    note_sampling,
    unknown,
)
from layerdiff.engines.watching import Engine, Watching, comes_from
from layerdiff_core.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from layerdiff.capture.model.models import Model

MODES = ("EXTEND", "MIXED", "DECODE")
HEALTH_CHECK = "HEALTH_CHECK"


class Progress(threading.local):
    root: Module | None = None
    requests: list[Any] | None = None
    batch: Any = None  # what the runner was handed
    runner: Any = None
    fed = False


class CapturedStep(NamedTuple):
    """A graph of the whole model, and the buffers from which it reads its tokens."""

    adapter: "SglangAdapter"
    ids: Tensor
    positions: Tensor
    is_rehearsal: bool = True

    def feed(self) -> Feed | None:
        return self.adapter.step_feed(self.ids, self.positions, None, late=True)


class SglangAdapter(Adapter):
    name = "SGLang"
    replays_are_work = False

    def __init__(self) -> None:
        self._engine = Engine(self.name, "sglang", "1.0", "fewer tokens can be compared")
        self._progress = Progress()
        self._histories = Histories()
        self._has_worker = False
        self._roots = ByIdentity[bool]()  # whether each is an encoder

    def watch(self) -> None:
        runner = ("sglang.srt.model_executor.model_runner", "ModelRunner")
        self._engine.watch(*runner, load_model=self._loading, forward=self._forwarding)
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
        return module if self._roots.get(module) is not None else None

    def records(self, module: Module) -> bool:
        # Such a layer returns its MLP's output, and leaves the residual in the batch object.
        return not defines(module, "ffn_boundary")

    def feed(
        self, model: "Model", module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Feed | None:
        return self.step_feed(*args[:3]) if module is model.root else None

    def capture(
        self,
        model: "Model",
        module: Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        keep: Callable[[Tensor], Tensor],
    ) -> CapturedCall | None:
        # The graph may work out its own ids from the step before, so they are copied in it.
        return CapturedStep(self, keep(args[0]), keep(args[1])) if module is model.root else None

    def step_feed(
        self, ids: Tensor, positions: Tensor, batch: Any, late: bool = False
    ) -> Feed | None:
        progress = self._progress
        if not progress.requests or progress.root is None:
            return None
        progress.fed = True
        if self._engine.understood:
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
                self._engine.give_up(repr(error))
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

    def _loading(self, runner: Any, *_: Any, **__: Any) -> Watching:
        yield
        if runner.is_draft_worker:
            return
        self._roots.set(runner.model, is_encoder(runner.model))
        _record_forward(runner.model)
        passes.model_of(runner.model)  # its prefill graphs hold only the body, which it calls alone
        if runner.device == "cuda":
            cuda_graphs().reserve()
        if peek(runner.server_args, "enable_torch_compile"):
            report_unseen(
                "Layers that SGLang compiles are not recorded.",
                "Start it without --enable-torch-compile to record them.",
            )

    def _forwarding(self, runner: Any, batch: Any = None, *_: Any, **__: Any) -> Watching:
        self._progress.batch = batch
        yield
        self._progress.batch = None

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
        progress = self._progress
        progress.runner, progress.root, progress.fed = runner, runner.model, False
        progress.requests = getattr(batch, "reqs", None)
        yield
        replaying.abandon()
        if progress.requests and not progress.fed and batch.forward_mode.name in MODES:
            report_unseen(
                "Some of SGLang's steps are not recorded: they bypass the model's own call, as "
                "context-parallel prefill does.",
                "Start SGLang without context parallelism, and without graphs, to record them.",
            )
        progress.runner = progress.root = progress.requests = None


def _history(runner: Any, request: Any) -> History:
    note_sampling(request.sampling_params)
    # An image needs no condition: the ids that stand in for it are made from its hash.
    conditions = []
    if request.lora_id:  # the id is new at each launch
        conditions = ["lora", runner.lora_manager.lora_refs[request.lora_id].lora_name]
    if request.input_embeds is not None:
        conditions.append(unknown())
    return History(request.rid, request.origin_input_ids[:], *conditions)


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
