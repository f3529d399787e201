"""vLLM: its model runner says which requests are in each step. `patches.VLLM` lists the hooks."""

import functools
import re
import threading
import weakref
from typing import Any

from torch import Tensor
from torch.nn import Module

from layerdiff.capture.hooks import passes
from layerdiff.capture.hooks.compiled import engine_probes, guard
from layerdiff.capture.hooks.graphs import replaying
from layerdiff.capture.hooks.graphs.watch import cuda_graphs
from layerdiff.capture.model.adapter import Adapter, CapturedCall, Continuation, Feed, Keep, TopCall
from layerdiff.capture.model.inspection import defines
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.packed import feed_without_requests, is_encoder
from layerdiff.engines.patches import FIRST_CHUNK_ONLY, NO_PROBES, VLLM
from layerdiff.engines.vllm_cache import separate_cache
from layerdiff.engines.vllm_requests import Requests, Step
from layerdiff.engines.watching import Engine, Watching, WeightReads, comes_from
from layerdiff.kernels.choice import compile_ahead
from layerdiff_core.config import settings
from layerdiff_core.interrupts import pass_on_interrupt

WARM_UP = re.compile(r"_\w*warmup\w*")


class Progress(threading.local):
    loading = False
    executing = False  # inside `execute_model`, for requests or for a warm-up
    step: Step | None = None
    serving = False  # the model's latest pass was for real requests


class VllmAdapter(Adapter):
    name = VLLM.name
    replays_are_work = False

    def __init__(self) -> None:
        self._engine = Engine(VLLM, self)
        self._progress = Progress()
        self._runners: weakref.WeakKeyDictionary[Any, Requests] = weakref.WeakKeyDictionary()
        self._weight_reads = WeightReads()
        self._sleeps_unwatched = False
        self._follows_steps = False  # `execute_model` has been seen to work
        self._awaits_probes = False

    def watch(self) -> None:
        self._engine.apply()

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
        if self._runners:
            # A runner has no model while it loads, which is not known if that patch failed.
            with self._engine.risking(FIRST_CHUNK_ONLY):
                loaded = (r.get_model() for r in self._runners if hasattr(r, "model"))
                return module if any(root is module for root in loaded) else None
        else:
            guard.keep_out()
            self._engine.lose(FIRST_CHUNK_ONLY, "its model runner was not found")
        return module if defines(module, "compute_logits") else None

    def feed(self, call: TopCall) -> Feed | Continuation | None:
        if not call.is_root:
            return self._part_called_alone(call)
        progress = self._progress
        ids, positions = call.kwargs.get("input_ids"), call.kwargs["positions"]
        feed = self.step_feed(positions.shape[-1], ids)
        is_warm_up = progress.step is None and (progress.executing or self._follows_steps)
        if feed is None and not is_warm_up and not _is_dummy_run():
            self._engine.lose_now(FIRST_CHUNK_ONLY, "its steps were not found")
            self._engine.report()
            progress.serving = ids is not None
            feed = None if ids is None else feed_without_requests(ids, positions)
        return feed

    def capture(self, call: TopCall, keep: Keep) -> CapturedCall | None:
        if not call.is_root:
            return None
        rows = call.kwargs["positions"].shape[-1]  # to which the graph's batches are padded
        feed = functools.partial(self.step_feed, rows, None, late=True)
        return CapturedCall(feed, is_rehearsal=True)

    def step_feed(self, rows: int, ids: Tensor | None, late: bool = False) -> Feed | None:
        feed, step = None, self._progress.step
        if step is not None:
            step.fed = True
            try:
                feed = self._runners[step.runner].feed(step, rows, ids, late)
                feed.logits_follow = not getattr(step.runner, "is_pooling_model", False)
            except Exception as error:
                pass_on_interrupt(error)
                self._engine.lose_now(FIRST_CHUNK_ONLY, error)
        self._progress.serving = feed is not None
        return feed

    def _part_called_alone(self, call: TopCall) -> Continuation | None:
        _, module, args, kwargs = call
        name = type(module).__name__
        if "LogitsProcessor" in name:
            if not self._progress.serving:
                return None
            if not kwargs.get("skip_gather", len(args) > 3 and args[3]):
                return Continuation()
            report_unseen(
                "vLLM's logits are not recorded: each rank computes only part of the vocabulary.",
                "Start vLLM without --enable-batch-sharded-sampling to record them.",
            )
        elif self._progress.step is not None and next(module.children(), None) is not None:
            report_unseen(
                f"vLLM runs {name} outside the model's forward pass, where it is not recorded.",
                "Check it in place with LAYERDIFF_SHADOW or LAYERDIFF_CHECK_OPS.",
                blocks=False,
            )
        return None

    def _add(self, runner: Any) -> Requests:
        # Markers are numbered by one process, and vLLM keeps its graphs on disk for others.
        guard.keep_out()
        if runner not in self._runners:
            self._runners[runner] = Requests()
            self._engine.follow(runner)
        return self._runners[runner]

    def _probe(self, runner: Any, root: Module) -> None:
        if settings.compiled() == "off":
            self._engine.leave_out(
                "Layers that vLLM compiles are not recorded.",
                "Unset LAYERDIFF_COMPILED.",
                blocks=False,
            )
            return
        places = engine_probes.choose(root, fuses_across=runner.device.type != "cpu")
        separate_cache(runner.vllm_config, root, engine_probes.digest(places))
        engine_probes.add(places, runner.device)
        self._awaits_probes = bool(places)

    def _end_step(self, step: Step) -> None:
        replaying.abandon()
        if not step.scheduled:
            return
        if not step.fed:
            report_unseen(
                "Some of vLLM's steps are not recorded: they bypass the model's own call, as "
                "dual-batch overlap does.",
                "Start vLLM without --enable-dbo, or with --enforce-eager, to record them.",
            )
        elif self._awaits_probes:
            self._awaits_probes = False
            if not engine_probes.have_run():
                self._engine.lose(NO_PROBES, "its compiled graph holds no probes")
        self._engine.report()
        if self._sleeps_unwatched:
            self._weight_reads.finish_if_new()

    # The watchers that the table names.

    def created(self, runner: Any, *_: Any, **__: Any) -> Watching:
        self._add(runner)
        yield

    def loading(self, runner: Any, *_: Any, **__: Any) -> Watching:
        requests = self._add(runner)
        outer, self._progress.loading = self._progress.loading, True
        yield
        self._progress.loading = outer
        if outer:
            return
        root, config = runner.get_model(), runner.vllm_config
        requests.is_encoder = is_encoder(root)
        if type(root).__call__ is not Module.__call__:
            _record_calls_of(type(root))
        can_sleep = getattr(config.model_config, "enable_sleep_mode", True)
        self._sleeps_unwatched = can_sleep and not self._engine.has("releasing_weights")
        if config.compilation_config.mode:
            self._probe(runner, root)

    def worker_loading(self, worker: Any, *_: Any, **__: Any) -> Watching:
        self._engine.follow(worker)
        yield
        # Allocate only here, outside the weights' pool, whose contents a deep sleep discards.
        runner = worker.model_runner
        if runner.device.type == "cuda":
            with self._engine.risking("the agent's kernels compile late", blocks=False):
                compile_ahead(runner.device)
        if _captures_graphs(runner):
            # vLLM gives its cache all the memory that the weights and a trial step leave free.
            runner.model_memory_usage += cuda_graphs().reserve()

    def releasing_weights(self, *_: Any, **__: Any) -> Watching:
        self._weight_reads.finish()
        yield

    def executing(self, runner: Any, scheduler_output: Any, *_: Any, **options: Any) -> Watching:
        progress = self._progress
        if progress.executing:
            yield
            return
        scheduled, step = scheduler_output.num_scheduled_tokens, None
        if not (options.get("dummy_run") or WARM_UP.fullmatch(next(iter(scheduled), ""))):
            self._follows_steps = False  # until this step's requests have been read
            requests = self._add(runner)
            for name in scheduler_output.finished_req_ids:
                requests.remove(name)
            for request in scheduler_output.scheduled_new_reqs:
                try:
                    requests.add(request)
                except Exception as error:
                    pass_on_interrupt(error)
                    self._engine.lose_now("some requests are not recorded", error)
            step, self._follows_steps = Step(runner, scheduled), True
        progress.executing, progress.step, progress.serving = True, step, False
        yield
        progress.executing, progress.step = False, None
        if step is not None:
            self._end_step(step)

    def preparing(self, *_: Any, **__: Any) -> Watching:
        batch = yield
        if self._progress.step is not None:
            self._progress.step.batch = batch


def _captures_graphs(runner: Any) -> bool:
    mode = runner.vllm_config.compilation_config.cudagraph_mode
    return bool(runner.device.type == "cuda" and mode.value)


def _record_calls_of(cls: Any) -> None:
    """A class that vLLM compiles has its own `__call__`, which skips the agent's wrapper."""
    call = cls.__call__

    @functools.wraps(call)
    def recorded(root: Module, /, *args: Any, **kwargs: Any) -> Any:
        return passes.run_pass(root, functools.partial(call, root), args, kwargs)

    cls.__call__ = recorded


def _is_dummy_run() -> bool:
    from vllm.forward_context import get_forward_context

    return get_forward_context().attn_metadata is None
