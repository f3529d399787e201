"""Users' own measurements of each module's call, kept here and sent as custom metrics."""

import contextlib
import numbers
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from layerdiff.capture.model.module_info import UNRECORDED
from layerdiff.capture.state import threads
from layerdiff.capture.state.run_state import current_run
from layerdiff.capture.stream import writer
from layerdiff.recorder import session
from layerdiff_core.config.rules import Rules, layer_index
from layerdiff_core.events import CustomMetric
from layerdiff_core.format import limits
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once

KEPT_RESULTS = 10_000


@dataclass(frozen=True)
class AnalysisCall:
    """What a hook is given. Read the tensors; do not change them."""

    tag: str  # "shadow" or "record"
    step: int
    layer: int | None
    name: str  # the module's path
    module: Module
    inputs: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    reference: Any  # the reference's output under `shadow`, and otherwise None


@dataclass(frozen=True)
class AnalysisResult:
    hook: str
    module: str
    step: int
    value: Any


Hook = Callable[[AnalysisCall], Any]


@dataclass(frozen=True)
class _Entry:
    hook: Hook
    name: str
    rules: Rules


class _Thread(threading.local):
    analyzing = False


_entries: list[_Entry] = []  # replaced, never changed, since other threads read it
_results: deque[AnalysisResult] = deque(maxlen=KEPT_RESULTS)
_shadowed: Counter[int] = Counter()  # by the id of a module
_observing = contextlib.ExitStack()
_thread = _Thread()


def add_analysis_hook(hook: Hook, modules: str = "*", *, name: str | None = None) -> Hook:
    """Call `hook(call)` after each chosen module of a shadowed or recorded model.

    What it returns is kept. A number, or a dict of numbers, also goes to the run's metrics.
    """
    _use([*_entries, _entry(hook, modules, name)])
    return hook


def set_analysis_hook(
    hook: Hook | None, modules: str = "*", *, name: str | None = None
) -> Hook | None:
    """Make this the only hook. None leaves none."""
    _use([] if hook is None else [_entry(hook, modules, name)])
    return hook


def clear_analysis_hooks() -> None:
    """Remove every hook. Their results stay readable."""
    _use([])


def analysis_results(*, clear: bool = False) -> list[AnalysisResult]:
    """The newest results, oldest first."""
    if clear:
        return [_results.popleft() for _ in range(len(_results))]
    return list(_results.copy())


@contextlib.contextmanager
def shadowed(modules: Iterable[Module]) -> Iterator[None]:
    """Inside the block, `shadow` calls the hooks for these modules."""
    ids = Counter(map(id, modules))
    _shadowed.update(ids)
    try:
        yield
    finally:
        _shadowed.__isub__(ids)


def analyze(
    path: str,
    module: Module,
    step: int,
    inputs: tuple[Any, ...],
    kwargs: dict[str, Any],
    output: Any,
    reference: Any = None,
    tag: str = "shadow",
) -> None:
    entries = [entry for entry in _entries if entry.rules.matches(path, type(module).__name__)]
    if not entries or _thread.analyzing:
        return
    call = AnalysisCall(
        tag, step, layer_index(path), path, module, inputs, kwargs, output, reference
    )
    _thread.analyzing = True
    try:
        with session.paused(), torch.no_grad():
            for entry in entries:
                _run(entry, call)
    finally:
        _thread.analyzing = False


def _entry(hook: Hook, modules: str, name: str | None) -> _Entry:
    if not callable(hook):
        raise TypeError(f"The hook is a {type(hook).__name__}. Give a function of one argument.")
    label = name or getattr(hook, "__name__", type(hook).__name__).strip("<>")
    return _Entry(hook, label, Rules.parse(modules))


def _run(entry: _Entry, call: AnalysisCall) -> None:
    try:
        value = entry.hook(call)
        if value is None:
            return
        if isinstance(value, Mapping):
            value = {key: _unwrapped(item) for key, item in value.items()}
            metrics = value
        else:
            value = _unwrapped(value)
            metrics = {entry.name: value}
        _results.append(AnalysisResult(entry.name, call.name, call.step, value))
        for key, number in metrics.items():
            if isinstance(number, numbers.Real):
                name = str(key)[: limits.NAME_LENGTH]
                writer.emit(
                    CustomMetric(name=name, module=call.name, step=call.step, value=float(number))
                )
    except Exception as error:
        pass_on_interrupt(error)
        warn_once(
            f"analysis hook {entry.name} {id(entry.hook)}",
            f"The analysis hook {entry.name!r} raised {error!r} on {call.name!r}. "
            "Inference goes on, and later errors of this hook are not shown.",
        )


def _unwrapped(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _use(entries: list[_Entry]) -> None:
    global _entries
    _entries = entries
    _observing.close()
    if entries:
        _observing.callback(session.observe(_observe))


def _observe(module: Module, call: Callable[[], Any], inputs: Any, kwargs: Any) -> Any:
    output, tape = call(), threads.thread.tape
    if tape and id(module) not in _shadowed and current_run().recording():
        info = tape.infos.get(id(module), UNRECORDED)
        if info is not UNRECORDED:
            analyze(info.path, module, session.current_step(), inputs, kwargs, output, tag="record")
    return output
