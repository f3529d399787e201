"""vLLM: its model runner says which requests are in each step."""

import re
import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.model.adapter import Adapter, Continuation, Feed
from layerdiff.capture.model.inspection import defines
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.packed import History, PackedFeed, Span, feed_without_requests, unknown
from layerdiff.engines.watching import Engine, Watching, comes_from
from layerdiff_core.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from layerdiff.capture.model.models import Model

FIX = "Start vLLM with --enforce-eager to record every layer."
WARM_UP = re.compile(r"_\w*warmup\w*")
FIRST_RUNNER = ("vllm.v1.worker.gpu_model_runner", "GPUModelRunner")
# These build a new InputBatch for each step, in `prepare_inputs`.
SECOND_RUNNERS = (
    ("vllm.v1.worker.gpu.model_runner", "GPUModelRunner"),
    ("vllm.v1.worker.cpu.standalone_model_runner", "StandaloneCPUModelRunner"),
)


@dataclass
class Step:
    runner: Any
    scheduled: dict[str, int]  # tokens, by request
    batch: Any = None
    fed: bool = False


class Progress(threading.local):
    loading = False
    step: Step | None = None
    serving = False  # the model's latest pass was for real requests


class VllmAdapter(Adapter):
    name = "vLLM"

    def __init__(self) -> None:
        self._engine = Engine(
            self.name, "vllm", "0.32 to 0.35", "only the first chunk of each prompt can be compared"
        )
        self._progress = Progress()
        self._runners: weakref.WeakKeyDictionary[Any, dict[str, History]] = (
            weakref.WeakKeyDictionary()
        )

    def watch(self) -> None:
        watchers = {"__init__": self._created, "execute_model": self._executing}
        self._engine.watch(*FIRST_RUNNER, **watchers)
        for runner in SECOND_RUNNERS:
            self._engine.watch(*runner, **watchers, prepare_inputs=self._preparing)

    def claims(self, module: Module) -> bool:
        # While it loads a Hugging Face model, vLLM also calls stubs and meta copies of its parts.
        if self._progress.loading:
            return True
        # With no engine running, one of vLLM's layers is a module like any other.
        in_engine = bool(self._runners) or defines(module, "compute_logits")
        return in_engine and comes_from("vllm", module)

    def root_of(self, module: Module) -> Module | None:
        if self._progress.loading:
            return None
        if not self._runners:
            self._engine.give_up("its model runner was not found")
        if not self._engine.understood:
            return module if defines(module, "compute_logits") else None
        return module if any(runner.get_model() is module for runner in self._runners) else None

    def feed(
        self, model: "Model", module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Feed | Continuation | None:
        if module is not model.root:
            return self._part_called_alone(module)
        feed = None
        if self._engine.understood:
            try:
                feed = self._read_step(kwargs)
            except Exception as error:
                pass_on_interrupt(error)
                self._engine.give_up(repr(error))
        if not self._engine.understood and not _is_dummy_run():
            feed = feed_without_requests(kwargs["input_ids"], kwargs["positions"])
        self._progress.serving = feed is not None
        return feed

    def _part_called_alone(self, module: Module) -> Continuation | None:
        name = type(module).__name__
        if "LogitsProcessor" in name:
            return Continuation() if self._progress.serving else None
        if self._progress.step is not None and next(module.children(), None) is not None:
            report_unseen(
                f"vLLM runs {name} outside the model's forward pass, where it is not recorded.",
                "Check it in place with LAYERDIFF_SHADOW or LAYERDIFF_CHECK_OPS.",
            )
        return None

    def _read_step(self, kwargs: dict[str, Any]) -> Feed | None:
        step = self._progress.step
        if step is None:
            return None
        step.fed = True
        if step.batch is None:
            batch, buffer = step.runner.input_batch, step.runner.input_ids.gpu
            lengths = [step.scheduled[request] for request in batch.req_ids]
            starts = batch.num_computed_tokens_cpu[: len(lengths)]
        else:
            batch, buffer = step.batch, step.batch.input_ids
            lengths, starts = batch.num_scheduled_tokens.tolist(), batch.num_computed_tokens_np
        histories = self._runners[step.runner]
        spans = [
            # A request that began before the agent attached has no known prompt.
            Span(histories.setdefault(request, History(request, ())), length, start)
            for request, length, start in zip(batch.req_ids, lengths, starts.tolist(), strict=True)
        ]
        # Multimodal models and later pipeline stages are given no ids, but the runner has them.
        ids = kwargs.get("input_ids")
        return PackedFeed(spans, buffer if ids is None else ids, kwargs["positions"])

    def _created(self, runner: Any, *_: Any, **__: Any) -> Watching:
        # vLLM keeps compiled graphs on disk, where a run without layerdiff would find them.
        guard.keep_out()
        self._runners.setdefault(runner, {})
        # A platform's own runner may replace these without calling the base's.
        self._engine.watch_class(
            type(runner), load_model=self._loading, execute_model=self._executing
        )
        yield

    def _loading(self, runner: Any, *_: Any, **__: Any) -> Watching:
        outer, self._progress.loading = self._progress.loading, True
        yield
        self._progress.loading = outer
        if runner.vllm_config.compilation_config.mode:
            report_unseen("vLLM compiles the model, so the layers inside it are not recorded.", FIX)

    def _executing(self, runner: Any, scheduler_output: Any, *_: Any, **options: Any) -> Watching:
        scheduled = scheduler_output.num_scheduled_tokens
        if (
            self._progress.step is not None
            or options.get("dummy_run")
            or any(map(WARM_UP.fullmatch, scheduled))
        ):
            yield
            return
        histories = self._runners.setdefault(runner, {})
        for request in scheduler_output.finished_req_ids:
            histories.pop(request, None)
        for new in scheduler_output.scheduled_new_reqs:
            histories[new.req_id] = _history(new)
        step = self._progress.step = Step(runner, scheduled)
        self._progress.serving = False
        yield
        self._progress.step = None
        if (
            scheduled
            and not step.fed
            and runner.vllm_config.compilation_config.cudagraph_mode.value
        ):
            report_unseen("vLLM replays CUDA graphs, and those steps are not recorded.", FIX)

    def _preparing(self, *_: Any, **__: Any) -> Watching:
        batch = yield
        if self._progress.step is not None:
            self._progress.step.batch = batch


def _history(request: Any) -> History:
    conditions: list[str] = [item.identifier for item in request.mm_features or ()]
    if request.lora_request is not None:
        conditions += ["lora", request.lora_request.lora_name]
    if request.prompt_embeds is not None:
        conditions.append(unknown())
    # After preemption, `prefill_token_ids` holds the answer so far too.
    prompt = getattr(request, "prefill_token_ids", None) or request.prompt_token_ids or ()
    return History(request.req_id, prompt, *conditions)


def _is_dummy_run() -> bool:
    from vllm.forward_context import get_forward_context

    return get_forward_context().attn_metadata is None
