"""Joins torch.compile once the program imports it."""

import sys

import torch

from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.import_hook import when_imported
from layerdiff_core.interrupts import pass_on_interrupt


def install() -> None:
    when_imported("torch._dynamo", _join_dynamo)
    when_imported("torch._inductor.compile_fx", _join_inductor)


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


def _join_inductor() -> None:
    try:
        from layerdiff.capture.hooks.compiled import inductor

        inductor.install()
    except Exception as error:
        pass_on_interrupt(error)
        guard.keep_out()
        _report_when_compiling(error)


def _report_when_compiling(error: Exception) -> None:
    """Most programs import dynamo and never use it, so wait for the first compilation."""
    sys.modules["torch._dynamo"].on_compile_start(
        lambda *_: report_unseen(
            f"Layers inside torch.compile are not recorded with torch {torch.__version__} "
            f"({error!r}).",
            "Run with TORCH_COMPILE_DISABLE=1 to record them.",
        )
    )
