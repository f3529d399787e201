"""Joins torch.compile once the program imports it."""

import functools
import sys
from typing import Any

import torch

from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.import_hook import when_imported
from layerdiff_core.interrupts import pass_on_interrupt


def install() -> None:
    when_imported("torch._dynamo", _join_dynamo)
    _watch_cuda_graphs()


def _join_dynamo() -> None:
    try:
        from layerdiff.capture.hooks.compiled import tracing

        tracing.install()
    except Exception as error:
        pass_on_interrupt(error)
        _report_when_compiling(error)
    counters = torch._dynamo.utils.counters
    if "stats" in counters and counters["stats"]["unique_graphs"]:
        report_unseen(
            "Layers in graphs that were compiled before layerdiff attached are not recorded.",
            "Attach first, or call torch.compiler.reset() after attaching.",
        )


def _report_when_compiling(error: Exception) -> None:
    """Most programs import dynamo and never use it, so wait for the first compilation."""
    sys.modules["torch._dynamo"].on_compile_start(
        lambda *_: report_unseen(
            f"Layers inside torch.compile are not recorded with torch {torch.__version__} "
            f"({error!r}).",
            "Run with TORCH_COMPILE_DISABLE=1 to record them.",
        )
    )


def _watch_cuda_graphs() -> None:
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def reported_replay(graph: Any) -> None:
        if not guard._kept_out:
            report_unseen(
                "Layers that run by CUDA-graph replay are not recorded.",
                "Turn the program's CUDA graphs off to record them.",
            )
        replay(graph)

    torch.cuda.CUDAGraph.replay = reported_replay  # type: ignore[method-assign,assignment]
