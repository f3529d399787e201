"""Every call that the agent makes to the CUDA driver."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache

from layerdiff_core.interrupts import ignoring

_CAPTURE_ACTIVE = 1
_CAPTURE_MODE_RELAXED = 2


class DriverError(RuntimeError):
    pass


def relax_capture_mode() -> None:
    """By default, waiting on any thread aborts a CUDA graph that another thread is capturing."""
    with ignoring(DriverError):
        _call("cuThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))


def last_nodes(stream: int) -> tuple[int, ...]:
    """The nodes that the stream's next captured kernel will follow."""
    status, nodes, count = c_int(), POINTER(c_void_p)(), c_size_t()
    results = (byref(status), None, None, byref(nodes), byref(count))
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *results)
    if status.value != _CAPTURE_ACTIVE:
        raise DriverError("the stream is not being captured")
    return tuple(nodes[: count.value])


def enable_nodes(executable: int, nodes: Sequence[int], on: bool) -> None:
    """A disabled node does nothing in later launches. Those already queued are not affected."""
    for node in nodes:
        _call("cuGraphNodeSetEnabled", c_void_p(executable), c_void_p(node), c_uint(on))


def _call(name: str, *arguments: object) -> None:
    function = getattr(_library(), name, None)
    if function is None:
        raise DriverError(f"the CUDA driver has no {name}")
    if code := function(*arguments):
        raise DriverError(f"{name} returned error {code}")


@cache
def _library() -> ctypes.CDLL | None:
    with ignoring(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None
