"""vLLM: its model runner says which requests are in each step."""

import functools
import hashlib
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from layerdiff.capture.hooks import passes
from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.hooks.compiled.engine_probes import add_probes
from layerdiff.capture.hooks.graphs import replaying
from layerdiff.capture.hooks.graphs.watch import cuda_graphs
from layerdiff.capture.model.adapter import Adapter, CapturedCall, Continuation, Feed
from layerdiff.capture.model.inspection import defines
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.packed import (
    History,
    IdleFeed,
    PackedFeed,
    Span,
    feed_without_requests,
    is_encoder,
    note_sampling,
    unknown,
)
from layerdiff.engines.watching import Engine, Watching, comes_from
from layerdiff.kernels import fingerprint
from layerdiff_core import settings
from layerdiff_core.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from layerdiff.capture.model.models import Model

MADE_UP_ID = re.compile(r".+-\w+-\d+")  # of an image, when vLLM has no cache to hash it for
WARM_UP = re.compile(r"_\w*warmup\w*")
FIRST_RUNNER = ("vllm.v1.worker.gpu_model_runner", "GPUModelRunner")
# These build a new InputBatch for each step, in `prepare_inputs`.
SECOND_RUNNERS = (
    ("vllm.v1.worker.gpu.model_runner", "GPUModelRunner"),
    ("vllm.v1.worker.cpu.standalone_model_runner", "StandaloneCPUModelRunner"),
)


@dataclass
class Requests:
    """Those that one runner is serving."""

    histories: dict[str, History] = field(default_factory=dict)
    sampled: set[str] = field(default_factory=set)
    is_encoder: bool = False


@dataclass
class Step:
    runner: Any
    scheduled: dict[str, int]  # tokens, by request
    batch: Any = None
    fed: bool = False


class CapturedStep(NamedTuple):
    """A graph of the whole model, for batches padded to so many rows."""

    adapter: "VllmAdapter"
    rows: int
    is_rehearsal: bool = True

    def feed(self) -> Feed | None:
        return self.adapter.step_feed(self.rows, None, late=True)


class Progress(threading.local):
    loading = False
    step: Step | None = None
    serving = False  # the model's latest pass was for real requests


class VllmAdapter(Adapter):
    name = "vLLM"
    replays_are_work = False

    def __init__(self) -> None:
        self._engine = Engine(
            self.name, "vllm", "0.32 to 0.35", "only the first chunk of each prompt can be compared"
        )
        self._progress = Progress()
        self._runners: weakref.WeakKeyDictionary[Any, Requests] = weakref.WeakKeyDictionary()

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
        feed = self.step_feed(kwargs["positions"].shape[-1], kwargs.get("input_ids"))
        if not self._engine.understood and not _is_dummy_run():
            feed = feed_without_requests(kwargs["input_ids"], kwargs["positions"])
            self._progress.serving = True
        return feed

    def capture(
        self,
        model: "Model",
        module: Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        keep: Callable[[Tensor], Tensor],
    ) -> CapturedCall | None:
        return CapturedStep(self, kwargs["positions"].shape[-1]) if module is model.root else None

    def step_feed(self, rows: int, ids: Tensor | None, late: bool = False) -> Feed | None:
        feed, step = None, self._progress.step
        if self._engine.understood and step is not None:
            try:
                feed = self._read_step(step, rows, ids, late)
                feed.logits_follow = not getattr(step.runner, "is_pooling_model", False)
            except Exception as error:
                pass_on_interrupt(error)
                self._engine.give_up(repr(error))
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

    def _read_step(self, step: Step, rows: int, ids: Tensor | None, late: bool) -> Feed:
        step.fed, runner, batch = True, step.runner, step.batch
        requests = self._runners[runner]
        if batch is None:
            names, starts = (
                runner.input_batch.req_ids[:],
                runner.input_batch.num_computed_tokens_cpu,
            )
        else:
            names, starts = batch.req_ids[:], batch.num_computed_tokens_np
        starts, histories = starts[: len(names)].copy(), requests.histories

        def spans() -> list[Span]:
            lengths = (
                [step.scheduled[name] for name in names]
                if batch is None
                else batch.num_scheduled_tokens.tolist()
            )
            # A request that began before the agent attached, or has ended since, has no prompt.
            own = (histories.get(name) or _without_prompt(name) for name in names)
            return list(map(Span, own, lengths, starts.tolist()))

        if requests.sampled.isdisjoint(names):
            return IdleFeed(rows, spans)
        # The runner's buffers are right for every model: a multimodal one is given no ids, and
        # positions in several dimensions.
        if batch is None:
            buffer, positions, boundaries = runner.input_ids.gpu, runner.positions, None
        else:
            buffer, positions = batch.input_ids, batch.positions
            boundaries = batch.query_start_loc if batch.num_draft_tokens else None
        positions = getattr(positions, "gpu", positions)[:rows]
        ids = buffer if ids is None else ids
        return PackedFeed(spans(), ids, positions, boundaries, requests.is_encoder, late)

    def _created(self, runner: Any, *_: Any, **__: Any) -> Watching:
        # Markers are numbered by one process, and vLLM keeps its graphs on disk for others.
        guard.keep_out()
        self._runners.setdefault(runner, Requests())
        # A platform's own runner may replace these without calling the base's.
        self._engine.watch_class(
            type(runner), load_model=self._loading, execute_model=self._executing
        )
        yield

    def _loading(self, runner: Any, *_: Any, **__: Any) -> Watching:
        outer, self._progress.loading = self._progress.loading, True
        yield
        self._progress.loading = outer
        if outer:
            return
        root, compilation = runner.get_model(), runner.vllm_config.compilation_config
        self._runners[runner].is_encoder = is_encoder(root)
        if type(root).__call__ is not Module.__call__:
            _record_calls_of(type(root))
        if compilation.mode and settings.compiled() == "off":
            report_unseen(
                "Layers that vLLM compiles are not recorded.", "Unset LAYERDIFF_COMPILED."
            )
        elif compilation.mode:
            digest = add_probes(root, runner.device, fuses_across=runner.device.type != "cpu")
            _add_to_cache_key(type(runner.vllm_config), digest)
        if runner.device.type == "cuda" and compilation.cudagraph_mode.value:
            # vLLM gives its cache all that the weights and a trial step leave free.
            runner.model_memory_usage += cuda_graphs().reserve()

    def _executing(self, runner: Any, scheduler_output: Any, *_: Any, **options: Any) -> Watching:
        scheduled = scheduler_output.num_scheduled_tokens
        if (
            self._progress.step is not None
            or options.get("dummy_run")
            or WARM_UP.fullmatch(next(iter(scheduled), ""))
        ):
            yield
            return
        requests = self._runners.setdefault(runner, Requests())
        for name in scheduler_output.finished_req_ids:
            requests.histories.pop(name, None)
            requests.sampled.discard(name)
        for new in scheduler_output.scheduled_new_reqs:
            requests.histories[new.req_id] = history = _history(new)
            if history.sampled:
                requests.sampled.add(new.req_id)
                note_sampling(new.sampling_params)
        step = self._progress.step = Step(runner, scheduled)
        self._progress.serving = False
        yield
        self._progress.step = None
        replaying.abandon()
        if scheduled and not step.fed and self._engine.understood:
            report_unseen(
                "Some of vLLM's steps are not recorded: they bypass the model's own call, as "
                "dual-batch overlap does.",
                "Start vLLM without --enable-dbo, or with --enforce-eager, to record them.",
            )

    def _preparing(self, *_: Any, **__: Any) -> Watching:
        batch = yield
        if self._progress.step is not None:
            self._progress.step.batch = batch


def _history(request: Any) -> History:
    conditions: list[str] = [_media_name(item) for item in request.mm_features or ()]
    if request.lora_request is not None:
        conditions += ["lora", request.lora_request.lora_name]
    if request.prompt_embeds is not None:
        conditions.append(unknown())
    # After preemption, `prefill_token_ids` holds the answer so far too.
    prompt = getattr(request, "prefill_token_ids", None) or request.prompt_token_ids or ()
    return History(request.req_id, prompt, *conditions, asked=len(request.prompt_token_ids or ()))


def _without_prompt(request: str) -> History:
    history = History(request, ())
    history.sampled = False
    return history


def _media_name(item: Any) -> str:
    if not MADE_UP_ID.fullmatch(item.identifier) or item.data is None:
        return str(item.identifier)
    fields = sorted((key, each.data) for key, each in item.data.items())
    return (
        " ".join(
            fingerprint(data).hash for _, data in fields if isinstance(data, Tensor) and data.is_cpu
        )
        or unknown()
    )


def _record_calls_of(cls: Any) -> None:
    """A class that vLLM compiles has a `__call__` of its own, which passes no wrapper of ours."""
    call = cls.__call__

    @functools.wraps(call)
    def recorded(root: Module, /, *args: Any, **kwargs: Any) -> Any:
        return passes.run_pass(root, functools.partial(call, root), args, kwargs)

    cls.__call__ = recorded


def _add_to_cache_key(config: Any, digest: str) -> None:
    """Or vLLM would load a graph that has no probes, or one whose probes this process lacks."""
    compute_hash = getattr(config.compute_hash, "__wrapped__", config.compute_hash)

    @functools.wraps(compute_hash)
    def with_probes(self: Any, *args: Any, **kwargs: Any) -> str:
        own = compute_hash(self, *args, **kwargs)
        return hashlib.sha256((own + digest).encode()).hexdigest()[: len(own)]

    config.compute_hash = with_probes


def _is_dummy_run() -> bool:
    from vllm.forward_context import get_forward_context

    return get_forward_context().attn_metadata is None
