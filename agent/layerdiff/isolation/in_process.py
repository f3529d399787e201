"""`isolate` for two models in one process."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from layerdiff.capture.model.inspection import uncompiled
from layerdiff.isolation.task import Task
from layerdiff.isolation.worker import working_on
from layerdiff.private_run import private_run
from layerdiff_client.client import Client
from layerdiff_client.extras import explain_missing_extra
from layerdiff_core import settings
from layerdiff_core.report import CompareOptions, Report


def isolate(
    baseline_model: Module,
    candidate_model: Module,
    work: Callable[[Any], object],
    expect: str | None = None,
    *,
    module_map: Mapping[str, str | list[str]] | None = None,
    name: str = "isolate",
    reproducers: str | os.PathLike[str] | None = None,
) -> Report:
    """Judge each module of the candidate on the baseline's inputs, and store the comparison.

    `work(model)` runs the workload, and is called a few times for each model.
    """
    with explain_missing_extra("`isolate`"):
        from layerdiff.isolation.driver import Request, run_isolation

    for model in (baseline_model, candidate_model):
        if not isinstance(model, Module):
            raise TypeError(f"isolate needs two torch models, not a {type(model).__name__}.")
    request = Request(
        partial(_run, baseline_model, work),
        partial(_run, candidate_model, work),
        expect,
        CompareOptions(module_map=dict(module_map or {})),
        name,
        Path(reproducers or settings.store_dir() / "reproducers").absolute(),
        progress=lambda _: None,
    )
    with Client() as client:
        return run_isolation(request, client)


def _run(
    model: Module, work: Callable[[Any], object], task: Task, variables: dict[str, str | None]
) -> None:
    """Each run draws the same random numbers, and leaves buffers as it found them."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if model.training else []
    devices = {weight.device.index or 0 for weight in model.parameters() if weight.is_cuda}
    try:
        with (
            private_run(model, variables),
            working_on(task, uncompiled(model)),
            torch.random.fork_rng(sorted(devices)),
            _eagerly(),
        ):
            work(model)
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)


def _eagerly() -> Any:
    """Compiled code has no boundaries. Asking for the stance would import the compiler."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )
