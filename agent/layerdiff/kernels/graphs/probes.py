"""What recording needs of CUDA graphs. Tests without a GPU put a stand-in in its place."""

from collections.abc import Sequence
from typing import Any

import torch

from layerdiff.kernels.choice import uses_triton
from layerdiff.kernels.graphs import cuda_driver
from layerdiff.kernels.graphs.copies import COPIES_PER_PROBE

_GRID = (4, 8, COPIES_PER_PROBE)


class Probes:
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def last_nodes(self) -> tuple[int, ...]:
        """Of the graph that this thread is capturing."""
        return cuda_driver.last_nodes(torch.cuda.current_stream().cuda_stream)

    def launch(self, table: torch.Tensor, number: int) -> None:
        if not uses_triton(table.device):
            raise RuntimeError("they need Triton")
        from layerdiff.kernels.graphs.probe_kernel import copy_rows

        copy_rows[_GRID](table, number, num_warps=8)

    def executable(self, graph: Any) -> int:
        return int(graph.raw_cuda_graph_exec())

    def switch(self, executable: int, nodes: Sequence[int], on: bool) -> None:
        cuda_driver.enable_nodes(executable, nodes, on)
