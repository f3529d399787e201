"""A stand-in for `torch.cuda.CUDAGraph` and its probes, on a CPU.

Like the real one it replays operators on the buffers that capture saw, runs no module code, and
refuses to read a value on the host during capture. Unlike it, capture also computes.
"""

import contextlib
import ctypes
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from layerdiff.capture.hooks.graphs.watch import GraphWatch
from layerdiff.kernels.graphs.copies import COPIES_PER_PROBE, COPY, TABLE_LINES
from layerdiff.kernels.graphs.probes import Probes

capturing = []


class Recorder(TorchDispatchMode):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **(kwargs or {}))
        if not is_view(operator, result, args):
            self.nodes.append(partial(run_again, operator, args, kwargs or {}, result))
        return result


def is_view(operator, result, args):
    """`reshape` and `to` are views or copies, as the case may be."""
    first = tree_leaves(result)[0]
    if operator._schema.is_mutable or not torch.is_tensor(first) or not torch.is_tensor(args[0]):
        return False
    return first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()


def run_again(operator, args, kwargs, kept):
    for old, new in zip(tree_leaves(kept), tree_leaves(operator(*args, **kwargs)), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class CpuGraph:
    def __init__(self, keep_graph=False):
        self.nodes, self.disabled = [], set()

    def capture_begin(self, **_):
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(Recorder(self.nodes))
        # A stream captures the agent's operators too, though it hides them from dispatch modes.
        self._stack.enter_context(
            mock.patch("torch._C._DisableTorchDispatch", contextlib.nullcontext)
        )
        self._stack.enter_context(
            mock.patch("torch.cuda.is_current_stream_capturing", lambda: True)
        )
        for key in (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot):
            self._stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        capturing.append(self)

    def capture_end(self):
        capturing.pop()
        self._stack.close()

    def instantiate(self):
        pass

    def raw_cuda_graph_exec(self):
        return self

    @torch.inference_mode()
    def replay(self):
        for number, node in enumerate(self.nodes):
            if number not in self.disabled:
                node()


class CpuProbes(Probes):
    launches = 0

    def device(self):
        return torch.device("cpu")

    def last_nodes(self):
        return (len(capturing[-1].nodes) - 1,)

    def launch(self, table, number):
        if capturing:
            capturing[-1].nodes.append(partial(self.copy_rows, table, number))

    def copy_rows(self, table, number):
        self.launches += 1
        lines = table.numpy().view(COPY)[number % TABLE_LINES :][:COPIES_PER_PROBE]
        for line in lines[lines["probe"] == number]:
            copy_line(line)

    def executable(self, graph):
        return graph

    def switch(self, executable, nodes, on):
        executable.disabled = set() if on else set(nodes)


def memory(address, count, kind=ctypes.c_uint8):
    return np.ctypeslib.as_array((kind * count).from_address(int(address)))


def copy_line(line):
    count, size, item = line["rows"], line["row_bytes"], line["item_bytes"]
    rows = memory(line["picks"], count, ctypes.c_int64) if line["picks"] else np.arange(count)
    within = np.arange(size)
    if line["item_run"]:
        within = line["item_strides"] @ np.divmod(within // item, line["item_run"]) + within % item
    places = (line["row_strides"] @ np.divmod(rows, line["row_run"]))[:, None] + within
    if count:
        memory(line["target"], count * size)[:] = memory(line["source"], places.max() + 1)[
            places.ravel()
        ]


def watched(probes=None):
    """A class of graphs that the agent watches, with a stage of its own."""
    cls = type("Graph", (CpuGraph,), {})
    GraphWatch(cls, probes or CpuProbes()).install()
    return cls
