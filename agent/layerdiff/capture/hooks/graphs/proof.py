"""The self-test that probes must pass on each device.

Replays with and without them must give the same bits, and the staged rows must have the summaries
that torch operators give.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff.capture.hooks.graphs.replaying import switch
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.model.module_info import named_info
from layerdiff.capture.trace.graph_tape import Part, Probed, ProbedGraph
from layerdiff.capture.trace.shapes import TOKENS, Subset
from layerdiff.capture.trace.staging import StagingPlan
from layerdiff.capture.trace.views import TensorViews, subset_view
from layerdiff.kernels import torch_ops
from layerdiff.kernels.gpu.triton_trial import agree, sample_rows
from layerdiff.kernels.graphs.copies import Region
from layerdiff.kernels.graphs.stage import StagedSummaries
from layerdiff.kernels.tensors import isolated
from layerdiff_core.rows import ROW

Capturing = Callable[[Callable[[], None]], Any]  # captures a function, and returns the graph
Replaying = Callable[[Any], None]


class ProofError(RuntimeError):
    pass


@isolated
def prove_on_sample(graph: ProbedGraph, capture: Capturing, replay: Replaying) -> None:
    """Test with a small graph of our own, which overwrites a tensor after it was probed."""
    source = sample_rows(graph.stage.device, torch.bfloat16)
    work, log = torch.empty_like(source), []

    def run() -> None:
        work.copy_(source)
        for tensor in (work, work[:, 3:], work[:, ::2]):
            region = Region.of(tensor)
            if (line := graph.line_for(region)) is not None:
                log.append(
                    Probed(
                        "0", region, line, True, False, named_info("", "", "module", False), None
                    )
                )
        work.neg_()

    graph.probes.launch(graph.stage.table, 0)  # compiles it, and copies nothing
    handle = capture(run)
    graph.stage.reserve(3 * source.nbytes, {source.dtype})
    staged = _compare_replays(graph, handle, replay, log, work)
    if not torch.equal(staged[0].view(torch.int16), source[-1:].view(torch.int16)):
        raise ProofError("a probe copied other values than the graph computed")


@isolated
def prove_on_warm_up(graph: ProbedGraph, part: Part, handle: Any, replay: Replaying) -> None:
    """Test with an engine's own graph, on the input that it has just warmed up with."""
    assert part.output is not None
    with torch.random.fork_rng([graph.stage.device] if part.output.is_cuda else []):
        _compare_replays(graph, handle, replay, part.log, part.output)


def _compare_replays(
    graph: ProbedGraph, handle: Any, replay: Replaying, log: list[Any], output: Tensor
) -> list[Tensor]:
    """Stages the last row of each tensor, and returns those rows."""

    def bits(probing: bool) -> Tensor:
        switch(graph, handle, probing)
        replay(handle)
        return output.contiguous().view(torch.uint8).clone()

    plain, again = bits(False), bits(False)
    planned = _stage_last_row(graph, log, len(output))
    # A graph that draws random numbers, or keeps state, differs from itself.
    if not torch.equal(bits(True), plain) and torch.equal(again, plain):
        raise ProofError("a replay with probes gave other bits than one without")
    stage, staging = graph.stage, planned.staging
    stage.summarize()
    found, staged = planned.collect()[0], []
    spans: list[Any] = []
    spans += [(dtype, span, None) for dtype, own in staging.spans.items() for span in own.tolist()]
    spans += [(n.dtype, n.span, n.scales) for n in staging.on_host if not n.is_logits]
    for dtype, (start, _, width, _, first), scales in spans:
        staged.append(stage.rows_at(planned, start, (1, width), dtype, scales))
        expected = torch_ops.summarize(staged[-1]).cpu().numpy().view(ROW)[:, 0]
        if not agree(found[first : first + 1], expected):
            raise ProofError("their summaries differ from those of torch operators")
    return staged


def _stage_last_row(graph: ProbedGraph, log: list[Any], rows: int) -> StagedSummaries:
    plan = StagingPlan(graph, log, TensorViews(Grid(1, rows)), graph.rules)
    narrowed = tuple(
        subset_view(view, Subset(TOKENS if view.split.rows == rows else None, 1), 1)
        for view in plan.views
    )
    planned = plan.replay(narrowed)
    return graph.stage.load([planned.staging], [np.full(len(planned.subsets), rows - 1)])[0]
