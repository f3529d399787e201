"""`isolate` for two models in one process."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Identity, Module

from layerdiff.capture.model.inspection import uncompiled
from layerdiff.recorder.private_run import private_run
from layerdiff.tools.isolation.task import Task, reproducer_folder
from layerdiff.tools.isolation.worker import working_on
from layerdiff_client.client import Client
from layerdiff_client.extras import explain_missing_extra
from layerdiff_core.models.report import CompareOptions, Report

if TYPE_CHECKING:
    from layerdiff.arrays.onnx.session import RecordedSession


def isolate(
    baseline_model: "Module | RecordedSession",
    candidate_model: "Module | RecordedSession",
    work: Callable[[Any], object],
    expect: str | None = None,
    *,
    module_map: Mapping[str, str | list[str]] | None = None,
    name: str = "isolate",
    reproducers: str | os.PathLike[str] | None = None,
) -> Report:
    """Judge each module of the candidate on the baseline's inputs, and store the comparison.

    `work(model)` runs the workload, and is called a few times for each model. A model may
    also be a session from `record_onnx`.
    """
    with explain_missing_extra("`isolate`"):
        from layerdiff.tools.isolation.driver import Request, run_isolation

    for model in (baseline_model, candidate_model):
        if not (isinstance(model, Module) or _is_session(model)):
            raise TypeError(
                "isolate needs torch models, or sessions from `record_onnx`, and not a "
                f"{type(model).__name__}."
            )
    request = Request(
        partial(_run, baseline_model, work),
        partial(_run, candidate_model, work),
        expect,
        CompareOptions(module_map=dict(module_map or {})),
        name,
        reproducer_folder(reproducers),
        progress=lambda _: None,
    )
    with Client() as client:
        return run_isolation(request, client)


def _is_session(model: object) -> bool:
    """Without importing ONNX Runtime, which a torch user need not have."""
    home = sys.modules.get("layerdiff.arrays.onnx.session")
    return home is not None and isinstance(model, home.RecordedSession)


def _run(
    model: "Module | RecordedSession",
    work: Callable[[Any], object],
    task: Task,
    variables: dict[str, str | None],
) -> None:
    """Each run draws the same random numbers, and leaves buffers as it found them."""
    if not isinstance(model, Module):
        from layerdiff.tools.isolation.onnx_side import working_on_sessions

        # A session records into the default recorder, so no real module needs attaching.
        with private_run(Identity(), variables), working_on_sessions(task):
            work(model)
        return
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
    has_compiler = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if has_compiler else nullcontext()
