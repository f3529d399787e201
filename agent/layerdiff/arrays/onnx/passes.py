"""Turns the runs of an ONNX session into passes."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from layerdiff.arrays.onnx.probe import Arrays, Opener, Probe, Probes
from layerdiff.arrays.onnx.quantized import input_roundings, quantization_of
from layerdiff.arrays.onnx.scopes import Scope
from layerdiff.arrays.passes import PassBuilder
from layerdiff.arrays.stream import start_pass
from layerdiff.arrays.tokens import GivenTokens, Sampler, given_tokens
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.state import control, launch
from layerdiff.capture.state.run_state import current_run
from layerdiff.capture.stream import writer
from layerdiff_core.events import Environment, Event, ModelDescription, Unseen
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once
from layerdiff_core.records import TOKEN, Call, ContextValue
from layerdiff_core.rows import summarize

_Result = TypeVar("_Result")


class ModuleCall(NamedTuple):
    """A module, and the names of its tensors that have a row for each token."""

    scope: Scope
    reads: list[str]
    writes: list[str]


class Run(NamedTuple):
    probe: Probe
    builder: PassBuilder
    calls: list[ModuleCall]
    feed: Arrays
    values: Arrays  # from the probe
    results: Arrays  # that the user got

    @property
    def logits(self) -> str | None:
        """The name of the output, if it holds logits."""
        main = self.calls[0].writes
        makers = [call.scope.path for call in self.calls if call.writes == main]
        is_named = any(name.endswith(("logits", "lm_head")) for name in (*main, *makers))
        return main[0] if main and is_named and self.values[main[0]].ndim == 3 else None


class RunRecorder:
    # Set by `isolate`. It returns the tensors to record in place of the probe's.
    visitor: ClassVar[Callable[[Run], Arrays] | None] = None
    is_known_causal: ClassVar[bool] = False  # from the other side of `isolate`
    # The ids of the sequences so far. A decoder may be two files, one of which takes the cache.
    _ids: NDArray[Any] | None = None

    def __init__(self, source: Path | bytes, opener: Opener, providers: list[str]) -> None:
        self._source, self._opener = source, opener
        self._step, self._sampler, self._lock = -1, Sampler(), threading.RLock()
        self.root = source.stem if isinstance(source, Path) else "model"
        self.open_probes(providers)

    def open_probes(self, providers: list[str]) -> None:
        self._providers, self._problem = providers, ""
        self._probes: Probes | None = None
        self._described_to: writer.Writer | None = None
        try:
            self._probes = Probes(self._source, self._opener)
            self.root = self._probes.all[0].scopes[0].cls or self.root
            self._description = self._describe(self._probes.all[0])
        except Exception as error:
            pass_on_interrupt(error)
            self._probes, self._problem = None, f"its graph could not be opened again: {error}"

    def guarded(self, action: Callable[[], _Result]) -> _Result | None:
        """A failure becomes a warning and a counted loss, and never reaches the host."""
        if current_run().overridden is False:
            return None
        with self._lock:
            try:
                writer.follow_settings(current_run())
                writer.current().note_work()
                return action()
            except Exception as error:
                pass_on_interrupt(error)
                warn_once("onnx", f"A run of {self.root} is not recorded: {error}.")
                writer.count_loss("an ONNX run could not be read", passes=1)
                return None
            finally:
                writer.flush(0)  # a loss too, or a comparison made at once would pass

    def record(self, feed: Arrays, results: Arrays) -> None:
        self._step += 1
        tokens, choice = self._tokens(feed), control.current()
        tokens = self._sampler.draw(tokens, choice.sample) if tokens.grid.length else tokens
        if self._step not in choice.steps or tokens.is_idle:
            return
        if self._probes is None:
            raise ValueError(self._problem)
        probe = self._probes.of(feed)
        values = probe.values(feed)
        builder = start_pass(self.root, self._step, tokens)
        if tokens.grid.samples:
            builder.conditions = _sample_sketches(feed, tokens.grid.batch)
        calls = _module_calls(probe.scopes, values, builder)
        run, visitor = Run(probe, builder, calls, feed, values, results), RunRecorder.visitor
        _add_calls(run._replace(values=visitor(run)) if visitor else run)
        if self._described_to is not writer.current():
            self._described_to = writer.current()
            for event in self._description:
                self._described_to.add_event(event)
        writer.current().add_built(builder)

    def _tokens(self, feed: Arrays) -> GivenTokens:
        integers = [a for a in feed.values() if a.dtype.kind in "iu" and a.ndim == 2]
        floats = [a for a in feed.values() if a.dtype.kind == "f" and a.ndim > 1]
        is_text = integers and next(iter(feed.values())).dtype.kind != "f"
        ids = feed.get("input_ids", integers[0] if is_text else None)
        if ids is None and not floats:
            raise ValueError("it has neither token ids of shape [batch, tokens] nor a float input")
        if ids is None:
            return GivenTokens(np.zeros(0, TOKEN), Grid(len(floats[0]), 0, samples=True))
        if (types := feed.get("token_type_ids")) is not None:
            ids = ids + (types.astype(np.int64) << 32)  # as a torch model's tokens are named
        mask = feed.get("attention_mask")
        cached = [a.shape[-2] for name, a in feed.items() if "past" in name and a.ndim == 4]
        # The mask counts better, since a cache may be a placeholder or have spare room.
        past = 0 if not cached else cached[0] if mask is None else mask.shape[1] - ids.shape[1]
        if past:
            known = RunRecorder._ids
            if known is None or len(known) != len(ids) or known.shape[1] < past:
                raise ValueError("its cache does not continue the run before it")
            ids = np.hstack([known[:, :past], ids])
        # With no cache the graph does not show that it is causal. The other run then decides.
        is_causal = bool(cached) or self._returns_cache() or self.is_known_causal
        if is_causal:
            RunRecorder._ids = ids.copy()
        tokens = given_tokens(ids, mask, past, causal=is_causal)
        return tokens._replace(grid=tokens.grid._replace(pooled=not is_causal))

    def _returns_cache(self) -> bool:
        outputs = self._probes.all[0].scopes[0].writes if self._probes else []
        return any(name.startswith("present") for name in outputs)

    def _describe(self, probe: Probe) -> list[Event]:
        options = self._opener.options or onnxruntime.SessionOptions()
        values: dict[str, ContextValue] = {
            "onnxruntime": onnxruntime.__version__,
            "providers": ",".join(self._providers),
            "graph_optimization_level": options.graph_optimization_level.name,
        }
        known = {"command": launch.command(), "quantization": quantization_of(probe.model.graph)}
        events: list[Event] = [
            Environment(values=values | {key: value for key, value in known.items() if value}),
            ModelDescription(
                root=self.root,
                modules={scope.path: scope.cls for scope in probe.scopes},
                input_rounding=input_roundings(probe.model.graph, probe.scopes),
            ),
        ]
        if len(probe.scopes) == 1:
            reason = "The ONNX graph names no modules, so only its output is recorded."
            fix = "Export it with torch 1.13 or later, and keep the nodes' names."
            events.append(Unseen(reason=reason, fix=fix, blocks=False))
        return events


def _sample_sketches(feed: Arrays, batch: int) -> NDArray[np.float32]:
    """For each sample, such as an image, the sketch that a torch model's pass has too."""
    inputs = [a for name, a in feed.items() if "mask" not in name and a.shape[:1] == (batch,)]
    sketches = (summarize(a.reshape(batch, -1))["buckets"] for a in inputs)
    return np.asarray(sum(np.roll(each, n, axis=1) for n, each in enumerate(sketches)), np.float32)


def _module_calls(scopes: list[Scope], values: Arrays, builder: PassBuilder) -> list[ModuleCall]:
    # In a text model, four dimensions are heads or a cache. In an image model they are features.
    limit = 4 if builder.tokens and builder.tokens.grid.length else 6

    def fitting(names: list[str]) -> list[str]:
        arrays = ((name, values[name]) for name in names if isinstance(values[name], np.ndarray))
        return [n for n, a in arrays if a.dtype.kind == "f" and a.ndim < limit and builder.fits(a)]

    calls = [ModuleCall(scope, fitting(scope.reads), fitting(scope.writes)) for scope in scopes]
    # A leaf with several results was called several times, and the calls cannot be told apart.
    return [
        call._replace(writes=call.writes[:1])
        for call in calls
        if not (call.scope.path and call.scope.is_leaf and len(call.writes) > 1)
    ]


def _add_calls(run: Run) -> None:
    _, builder, calls, _, values, results = run
    logits = run.logits
    full = control.current().full
    whole = {n for c in calls if full and full.matches(c.scope.path, c.scope.cls) for n in c.writes}
    numbers: dict[str | None, int] = {}
    tensors: dict[str, int] = {}
    for scope, reads, writes in calls:
        for name in (name for name in reads + writes if name not in tensors):
            tensors[name] = builder.add_tensor(values[name], name == logits, whole=name in whole)
        made = [tensors[name] for name in writes]
        # The root has the result that the user got, which fusions can make differ from the probe's.
        for name in (name for name in writes if not scope.path and name in results):
            if not np.array_equal(results[name], values[name], equal_nan=True):
                made = [builder.add_tensor(results[name], name == logits, whole=name in whole)]
        parent = numbers.get(scope.parent, -1)
        numbers[scope.path] = len(builder.calls)
        inputs = tuple((str(slot), tensors[name]) for slot, name in enumerate(reads))
        outputs = tuple(("0", tensor) for tensor in made)
        builder.calls.append(Call(scope.path, scope.cls, parent, inputs, outputs))
