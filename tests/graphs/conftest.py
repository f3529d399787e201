"""Each test runs on a CPU stand-in for CUDA graphs and, where there is a GPU, on real ones."""

from contextlib import contextmanager

import pytest
import torch

from layerdiff.capture.model.adapter import HostCopy
from tests.capture.conftest import llama  # noqa: F401
from tests.support import cpu_graph
from tests.support.recorded import record  # noqa: F401


class Graphs:
    def __init__(self, device):
        self.device = device
        self.probes = cpu_graph.CpuProbes()
        self.new = cpu_graph.watched(self.probes) if device == "cpu" else torch.cuda.CUDAGraph

    @contextmanager
    def capture(self):
        graph = self.new()
        if self.device == "cuda":
            with torch.cuda.graph(graph):
                yield graph
            return
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()


@pytest.fixture(params=["cpu", "cuda"])
def graphs(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("It needs a GPU.")
    monkeypatch.setattr(HostCopy, "saw_device", False)
    with torch.no_grad():
        yield Graphs(request.param)
