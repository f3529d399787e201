"""`layerdiff doctor --gpu`: records a small model on this GPU, eagerly and in a CUDA graph.

Run as a module, it prints each finding as a line of JSON. It reads nothing of the user's.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerdiff.kernels.choice import uses_triton
from layerdiff.kernels.gpu.triton_trial import DTYPES, kernel_for
from layerdiff.recorder.dumping import Recorder
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.format.spool import spooled_frames
from layerdiff_core.records import Pass


class CheckFailed(Exception):
    pass


def findings() -> Iterator[tuple[str, str]]:
    if not torch.cuda.is_available():
        yield "problem", f"torch {torch.__version__} sees no GPU."
        return
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    runtime = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"HIP {torch.version.hip}"
    yield (
        "ok",
        f"{torch.cuda.get_device_name()} ({capability}), torch {torch.__version__}, {runtime}.",
    )
    for check in (_kernel, _eager, _graph, _compiled):
        try:
            with torch.no_grad():
                yield "ok", check()
        except Exception as error:
            cause = error if isinstance(error, CheckFailed) else repr(error)
            yield "problem", f"{check.__doc__} failed: {cause}"


def _kernel() -> str:
    """The summary kernel's trial"""
    device = torch.device("cuda", torch.cuda.current_device())
    if not uses_triton(device):
        raise CheckFailed("Triton is missing or turned off. CUDA graphs cannot be recorded.")
    for dtype in sorted(DTYPES, key=str):
        kernel = kernel_for(device, dtype, torch.cuda.current_stream())
        assert kernel is not None
        kernel.try_spans(device, dtype)
        if not kernel.trusted:
            raise CheckFailed(f"it is not used for {dtype}. Slower torch operators are.")
    return f"The summary kernel matches torch's operators in {len(DTYPES)} dtypes."


def _eager() -> str:
    """Recording in eager mode"""
    return f"Eager mode: {_same_bits(lambda model, ids: model(ids), exact_rows=True)}."


def _graph() -> str:
    """Recording a CUDA graph"""

    def replay(model: nn.Module, ids: Tensor) -> Tensor:
        static, graph = torch.zeros_like(ids), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output: Tensor = model(static)
        static.copy_(ids)
        graph.replay()
        return output.clone()

    return f"A CUDA graph: {_same_bits(replay, exact_rows=True)}."


def _compiled() -> str:
    """Recording under torch.compile with CUDA graphs"""

    def run(model: nn.Module, ids: Tensor) -> Tensor:
        torch.compiler.reset()
        step = torch.compile(model, mode="reduce-overhead")
        outputs: list[Tensor] = [step(ids).clone() for _ in range(3)]
        return outputs[-1]

    return f'mode="reduce-overhead": {_same_bits(run, exact_rows=False)}.'


def _same_bits(run: Callable[[nn.Module, Tensor], Any], exact_rows: bool) -> str:
    torch.manual_seed(0)
    layers = (
        nn.Embedding(512, 256),
        nn.Linear(256, 512),
        nn.ReLU(inplace=True),
        nn.Linear(512, 256),
    )
    model, ids = (
        nn.Sequential(*layers).to("cuda", torch.bfloat16),
        torch.randint(512, (2, 8), device="cuda"),
    )
    model(ids)
    plain = run(model, ids)
    with tempfile.TemporaryDirectory() as store:
        with Recorder(dir=store, server=None).recording(model):
            model(ids)
            recorded = run(model, ids)
        passes = _passes_in(Path(store))
    if not torch.equal(plain, recorded):
        raise CheckFailed("the output changed. Do not record this mode.")
    first, *_, last = passes
    found, wanted = (set(item.rows["hash"].tolist()) for item in (last, first))
    if found != wanted if exact_rows else not np.isin(last.rows["hash"], first.rows["hash"]).any():
        raise CheckFailed("its rows are not those of an eager pass.")
    return f"the output keeps its bits, and {len(last.rows)} rows are recorded"


def _passes_in(store: Path) -> list[Pass]:
    frames = [decode_frame(path.read_bytes()) for path in spooled_frames(store)]
    frames.sort(key=lambda frame: frame.seq)
    for event in (event for frame in frames for event in frame.events):
        if event.kind == "loss" or event.kind == "unseen":
            raise CheckFailed(event.reason)
    return [item for frame in frames for item in frame.passes]


if __name__ == "__main__":
    for finding in findings():
        print(json.dumps(finding), flush=True)
