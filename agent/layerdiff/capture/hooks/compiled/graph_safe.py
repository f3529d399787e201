"""Methods of the dumper that a compiled model can call with no graph break."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from layerdiff.import_hook import when_imported

_Method = TypeVar("_Method", bound=Callable[..., None])

methods: set[Callable[..., None]] = set()


def graph_safe(method: _Method) -> _Method:
    """Dynamo traces nothing of the method. `graph_tracing` has the graph call it as it runs."""
    set_callback = torch._C._dynamo.eval_frame.set_eval_frame

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling():
            callback = set_callback(None)
            try:
                method(*args, **kwargs)
            finally:
                set_callback(callback)

    methods.add(call)
    skip_frames_of(call)
    return cast(_Method, call)


def skip_frames_of(function: Callable[..., Any]) -> None:
    """Between graphs it really runs, and dynamo would compile it like the model's code."""

    def skip() -> None:
        from torch._dynamo.eval_frame import skip_code

        skip_code(function.__code__)

    when_imported("torch._dynamo", skip)
