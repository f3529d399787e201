"""The beginning and end of a capture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from layerdiff.capture.hooks import passes
from layerdiff.capture.state.threads import thread
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.capture.trace.graph_tape import GraphTape, Probed, ProbedGraph
from layerdiff.capture.trace.tape import Tape
from layerdiff.kernels.graphs.probes import Probes
from layerdiff.kernels.graphs.stage import Stage

WITHOUT_GRAPHS = "Turn the program's CUDA graphs off to record them."


@dataclass
class Capture:
    graph: ProbedGraph
    tape: GraphTape
    outer: Tape | Literal[False] | None


def prepare(stage: Stage, probes: Probes) -> Capture | None:
    """Call it before the capture begins. Return None inside a pass of an unfollowed model."""
    outer = thread.tape
    if outer is not None and (thread.paused or passes.latest.model is None):
        return None
    stage.renew_scratch()
    return Capture(
        ProbedGraph(stage, probes), outer if isinstance(outer, GraphTape) else GraphTape(), outer
    )


def begin(capture: Capture) -> None:
    tape = thread.capture = capture.tape
    tape.graph, capture.graph.inputs = capture.graph, tape.inputs
    if capture.outer is not None and (model := passes.latest.model) is not None:
        tape.begin_part(model, None)
        thread.tape = tape


def end(capture: Capture) -> None:
    """A call that began in this graph, and has not returned, stays on its tape."""
    thread.capture = capture.tape.graph = None
    if capture.outer is not None and not isinstance(capture.outer, GraphTape):
        thread.tape = capture.outer


def finish(capture: Capture, prove: Callable[[ProbedGraph], None]) -> ProbedGraph | None:
    """Call it after the capture has ended. Return None if the graph holds nothing of a model."""
    graph = capture.graph
    if thread.tape is not capture.tape:  # else the call goes on in another graph
        capture.tape.inputs.hold()
    graph.parts = [part for part in graph.parts if part.log or part.call or part.ends_pass]
    if capture.tape.lost or capture.tape.interrupted or graph.is_full:
        report_unseen(
            "Some tensors in a CUDA graph have no probe, and are not recorded.", WITHOUT_GRAPHS
        )
    if not graph.parts or capture.tape.interrupted:
        return None
    probed = (entry for part in graph.parts for entry in part.log if type(entry) is Probed)
    graph.stage.reserve(graph.nbytes, {entry.region.dtype for entry in probed if not entry.scale})
    prove(graph)
    return graph
