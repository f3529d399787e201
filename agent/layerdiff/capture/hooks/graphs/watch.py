"""Wraps the methods of `torch.cuda.CUDAGraph`. Nothing here lets an error reach the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from layerdiff.capture.hooks.graphs import capturing, proof, replaying
from layerdiff.capture.hooks.graphs.capturing import WITHOUT_GRAPHS, Capture
from layerdiff.capture.model import models
from layerdiff.capture.state.launch import rank_and_world_size
from layerdiff.capture.state.threads import thread
from layerdiff.capture.state.weak import ByIdentity
from layerdiff.capture.stream import writer
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.capture.trace.graph_tape import ProbedGraph
from layerdiff.kernels.graphs.probes import Probes
from layerdiff.kernels.graphs.stage import STAGE_BYTES, Stage
from layerdiff_core.interrupts import ignoring, pass_on_interrupt
from layerdiff_core.notices import warn_once


class GraphWatch:
    def __init__(self, cls: Any, probes: Probes) -> None:
        self._cls, self._probes = cls, probes
        self._init, self._replay = cls.__init__, cls.replay
        self._capture_begin, self._capture_end = cls.capture_begin, cls.capture_end
        self._stages: dict[torch.device, Stage] = {}
        self._rehearsed: set[Stage] = set()
        self._kept = ByIdentity[bool]()  # whether the host itself asked torch to keep the graph
        self._captures = ByIdentity[Capture]()
        self._graphs = ByIdentity[ProbedGraph | bool]()  # False where it holds no layer
        self._can_keep = hasattr(cls, "raw_cuda_graph_exec")

    def install(self) -> None:
        wrappers = {
            "__init__": self._created,
            "capture_begin": self._beginning,
            "capture_end": self._ending,
            "replay": self._replaying,
        }
        for name, wrapper in wrappers.items():
            setattr(self._cls, name, _as_method(wrapper, getattr(self._cls, name)))

    def reserve(self) -> int:
        """Take the memory that graphs will need, before an engine gives the rest to its cache."""
        with ignoring(RuntimeError), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            stage = self.stage()
            stage.reserve(0 if stage.failure else STAGE_BYTES, set())
            return stage.nbytes
        return 0

    def stage(self) -> Stage:
        """The current device's stage. Call it on a stream that can be captured."""
        device = self._probes.device()
        if device not in self._stages:
            stage = self._stages[device] = Stage(device)
            stage.failure = "their trial was interrupted"
            graph = ProbedGraph(stage, self._probes)
            graph.can_switch = self._can_keep
            self._try(stage, lambda: proof.prove_on_sample(graph, self._capture_own, self._replay))
        return self._stages[device]

    def _created(self, graph: Any, /, *args: Any, **kwargs: Any) -> None:
        """Make torch keep the graph's nodes, since probes are switched through them."""
        if (
            self._can_keep
            and models.any_followed()
            and len(args) + len(kwargs) <= 1
            and set(kwargs) <= {"keep_graph"}
        ):
            self._init(graph, True)
            self._kept.set(graph, any((*args, *kwargs.values())))
        else:
            self._init(graph, *args, **kwargs)

    def _beginning(self, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture = None
        self._graphs.pop(graph)
        if models.any_followed() and thread.capture is None:
            with _contained("A CUDA graph gets no probes"):
                capture = capturing.prepare(self.stage(), self._probes)
            if not thread.paused:  # a graph that is skipped now is not reported as older later
                self._graphs.set(graph, False)
        result = self._capture_begin(graph, *args, **kwargs)
        if capture is not None:
            self._captures.set(graph, capture)
            capturing.begin(capture)
        return result

    def _ending(self, graph: Any) -> Any:
        capture = self._captures.get(graph)
        self._captures.pop(graph)
        if capture is not None:
            capturing.end(capture)
        result = self._capture_end(graph)
        if self._kept.get(graph) is False:
            _instantiate(graph)
        if capture is not None:
            capture.graph.can_switch = self._kept.get(graph) is not None
            with _contained("A CUDA graph's probes are not used"):
                probed = capturing.finish(capture, functools.partial(self._rehearse, graph))
                self._graphs.set(graph, probed or False)
        return result

    def _replaying(self, graph: Any) -> Any:
        probed = self._graphs.get(graph)
        if probed is None and models.any_followed() and not thread.paused:
            report_unseen(
                "Layers in CUDA graphs that are older than the recording are not recorded.",
                "Attach before they are captured.",
            )
        if not isinstance(probed, ProbedGraph) or thread.capture is not None:
            return self._replay(graph)
        outer, run, done = thread.tape, thread.run, ""
        try:
            running = replaying.before(probed, graph)
            done = "preparing"
            self._replay(graph)
            done = "replaying"
            replaying.after(probed, running)
        except BaseException as error:
            replaying.release(probed.stage)
            thread.tape, thread.busy, thread.run = outer, False, run
            if outer:
                outer.interrupt()
            if done == "preparing":  # the host's own call failed
                raise
            pass_on_interrupt(error)
            warn_once("replay", f"A replay of a CUDA graph is not recorded: {error!r}.")
            writer.count_loss("an error in the agent", passes=1)
            if not done:
                self._replay(graph)
        return None

    def _rehearse(self, handle: Any, graph: ProbedGraph) -> None:
        for part in graph.parts:
            # On several ranks the graph holds collectives, and one rank must not run those alone.
            alone = rank_and_world_size()[1] == 1 and len(graph.parts) == 1
            if (
                part.output is not None
                and alone
                and graph.stage not in self._rehearsed
                and not graph.stage.failure
            ):
                self._rehearsed.add(graph.stage)
                self._try(
                    graph.stage,
                    functools.partial(proof.prove_on_warm_up, graph, part, handle, self._replay),
                )
            part.output = None

    def _capture_own(self, work: Callable[[], None]) -> Any:
        graph = self._cls.__new__(self._cls)
        self._init(graph, *[True] * self._can_keep)
        self._capture_begin(graph, capture_error_mode="thread_local")
        try:
            work()
        finally:
            self._capture_end(graph)
        if self._can_keep:
            _instantiate(graph)
        return graph

    def _try(self, stage: Stage, prove: Callable[[], None]) -> None:
        try:
            prove()
            stage.failure = ""
        except Exception as error:
            pass_on_interrupt(error)
            stage.failure = f"the probes failed their trial ({str(error)[-200:].strip()})"


def _instantiate(graph: Any) -> None:
    """Instantiate the graph, unless `capture_end` has done so, as it does from torch 2.14."""
    if not getattr(graph, "_has_graph_exec", False):
        graph.instantiate()


class _contained:
    def __init__(self, outcome: str) -> None:
        self._outcome = outcome

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if error is not None:
            pass_on_interrupt(error)
            report_unseen(
                f"{self._outcome} ({error!r}), so its layers are not recorded.", WITHOUT_GRAPHS
            )
        return True


def _as_method(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(graph, *args, **kwargs)

    return method


@functools.cache
def cuda_graphs() -> GraphWatch:
    watch = GraphWatch(torch.cuda.CUDAGraph, Probes())
    watch.install()
    return watch
