"""The operator that, inside a compiled graph, does what the wrapper does around an eager call."""

import threading
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from layerdiff.capture.hooks import passes
from layerdiff.capture.model.inspection import calling_frames, locals_of
from layerdiff.capture.state.threads import thread
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.capture.trace.next_tokens import drop_held_logits
from layerdiff_core.interrupts import pass_on_interrupt

EAGER = "Run with TORCH_COMPILE_DISABLE=1 to record them."
OPAQUE = object()  # an argument that cannot pass through a graph, such as a cache


class Hole(NamedTuple):
    """The place of one of a marker's tensors."""

    number: int


class Route(NamedTuple):
    """Dynamo's own expression for a module, in the variables of the compiled function.

    Like layers share a graph, so only the running frame knows which of them it is.
    """

    function: tuple[str, str]  # its file and name
    expression: CodeType

    def follow(self) -> Module:
        for frame in calling_frames():
            if (frame.f_code.co_filename, frame.f_code.co_name) == self.function:
                scope = {"L": locals_of(frame), "G": frame.f_globals}
                module: Module = eval(self.expression, scope, _helpers)
                return module
        raise LookupError("the graph runs outside the function that it was compiled for")


class Marker(NamedTuple):
    action: Callable[[Any], None]
    skeleton: Any  # what the action is given: a call's (args, kwargs), or its result
    is_first: bool  # of its graph


class _Open(threading.local):
    """A pass that a marker began, because the compiled function calls the root itself."""

    root: Module | None = None
    opened: passes.OpenPass | None = None


_markers: list[Marker] = []
_open = _Open()
_helpers: dict[str, object] = {}  # the functions that dynamo's routes can name


@cache
def operator() -> Any:
    """Defined at the first trace, since dynamo is sometimes imported halfway through these."""
    from torch._dynamo import guards
    from torch._higher_order_ops import effects

    _helpers.update(guards._get_closure_vars())
    torch.library.define(
        "layerdiff::mark", "(Tensor? token, Tensor?[] values, int number, bool on_gpu) -> Tensor"
    )
    torch.library.impl("layerdiff::mark", "CompositeExplicitAutograd", _run)
    torch.library.register_fake("layerdiff::mark", new_token)
    mark = torch.ops.layerdiff.mark.default
    # With no effect declared, the compiler would drop it as dead code.
    effects._register_effectful_op(mark, effects._EffectType.ORDERED)
    return mark


def add(marker: Marker) -> int:
    _markers.append(marker)
    return len(_markers) - 1


def is_dump(number: Any) -> bool:
    """The user asked for its tensors, whatever that does to fusion."""
    return getattr(_markers[number].action, "func", None) is call_method


def report_failure(error: BaseException) -> None:
    report_unseen(f"Layers inside torch.compile could not be recorded ({error!r}).", EAGER)


def new_token(token: object, tensors: object, number: int, on_gpu: bool) -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")


def _run(token: object, tensors: list[torch.Tensor], number: int, on_gpu: bool) -> torch.Tensor:
    try:
        marker = _markers[number]
        if marker.is_first and _open.opened is not None:
            _end_pass(None, RuntimeError())  # the graph that began it has raised
        if thread.capture is not None:
            thread.capture.in_compiled_code = True
        marker.action(_filled(marker.skeleton, tensors))
        if on_gpu and thread.capture is None:
            _leave_pool_empty()
    except BaseException as error:
        if thread.tape:
            thread.tape.interrupt()
        elif _open.opened is None and thread.busy:  # it came while a pass began or ended
            thread.tape, thread.busy = None, False
        pass_on_interrupt(error)
        report_failure(error)
    return new_token(token, tensors, number, on_gpu)


def _leave_pool_empty() -> None:
    """This may be a CUDA graph's warm-up. Torch raises if that leaves a tensor in its pool."""
    tape, origin = thread.tape, passes.latest.origin
    if tape:
        tape.seal()
    elif origin is not None:  # the pass has ended inside the graph
        drop_held_logits(origin.model)
    for holder in (tape, origin):
        if holder and holder.choice is not None:
            holder.choice.free_device_memory()


def enter(route: Route, call: tuple[Any, Any]) -> None:
    tape = thread.tape
    if tape is None:
        module = route.follow()
        _open.opened = passes.begin(module, *call)
        _open.root = module if _open.opened else None
    elif tape and (info := passes.info_of(tape, route.follow())).recorded:
        tape.enter(info, *call)


def leave(route: Route, output: object) -> None:
    tape = thread.tape
    if _open.root is not None and route.follow() is _open.root:
        _end_pass(output, None)
    elif tape and passes.info_of(tape, route.follow()).recorded:
        tape.exit(output)


def probe(route: Route, call: tuple[Any, Any, Any]) -> None:
    if thread.tape:
        passes.record_probe(route.follow(), *call)


def call_method(method: Callable[..., None], call: tuple[Any, Any]) -> None:
    method(*call[0], **call[1])


def _end_pass(output: object, error: BaseException | None) -> None:
    opened, _open.root, _open.opened = _open.opened, None, None
    if opened is not None:
        passes.end(opened, output, error)


def _filled(skeleton: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(skeleton, Hole):
        return tensors[skeleton.number]
    if isinstance(skeleton, tuple):
        return tuple(_filled(item, tensors) for item in skeleton)
    if isinstance(skeleton, dict):
        return {key: _filled(item, tensors) for key, item in skeleton.items()}
    return skeleton
