"""`dumper` where torch is not installed. It has the same methods, but for those about models."""

import atexit
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.arrays.passes import PassBuilder
from layerdiff.arrays.stream import ArrayStream
from layerdiff.arrays.tokens import GivenTokens, as_numpy, tokens_or_warning
from layerdiff.capture.state import context as contexts
from layerdiff.capture.state.switches import switches
from layerdiff_core import settings
from layerdiff_core.events import Loss
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once

_MOST_CALLS = 2000  # of one pass


class ArrayDumper:
    def __init__(self) -> None:
        self._stream = ArrayStream()
        self._step, self._begun = 0, False
        self._tokens: GivenTokens | None = None
        self._builder: PassBuilder | None = None
        self._lost = 0
        atexit.register(self._write)

    def dump(self, name: str, value: Any, **context: object) -> None:
        """Record an array, a number, text or any nesting of them. It never raises."""
        self._begun = True
        try:
            switches.read_variable()
            if not (switches.enabled() and self._step in settings.steps()):
                return
            self._builder = self._builder or PassBuilder("", self._step, self._tokens)
            arrays = dict(_arrays(value() if callable(value) else value, ""))
            tags = contexts.merged(contexts.current.get(), context)
            self._builder.add_dump(str(name), arrays, tuple(t for t in tags if t[1] is not None))
            if len(self._builder.calls) >= _MOST_CALLS:
                self._write()
        except Exception as error:
            pass_on_interrupt(error)
            warn_once(f"dump {name}", f"The dump {name!r} is not recorded: {error!r}.")
            self._lost += 1

    @contextmanager
    def tokens(
        self, ids: Any, *, mask: Any = None, past: int = 0, causal: bool = True
    ) -> Iterator[None]:
        """Give the block's dumps these tokens, as a step of their own."""
        self.step()
        self._tokens = tokens_or_warning(ids, mask, past, causal)
        try:
            yield
        finally:
            self._write()
            self._tokens = None

    def step(self) -> None:
        switches.read_variable()
        self._write()
        self._step, self._begun = self._step + self._begun, True

    on_forward_pass_start = step

    def set_ctx(self, **values: object) -> None:
        contexts.current.set(contexts.merged(contexts.current.get(), values))

    def ctx(self, **values: object) -> contexts.Tagged:
        return contexts.Tagged(values)

    def override_enable(self, enabled: bool | None) -> None:
        switches.override(enabled)

    def flush(self, timeout: float = 10.0) -> None:
        self._write()
        self._stream.flush(timeout)

    def _write(self) -> None:
        builder, self._builder = self._builder, None
        if builder is not None and builder.calls:
            lost, self._lost = self._lost, 0
            losses = [Loss(reason="dumps could not be read", tensors=lost)] if lost else []
            item = builder.finish(settings.parse_context(settings.text("CTX")))
            self._stream.write(item, events=losses)


def _arrays(value: Any, slot: str) -> Iterator[tuple[str, NDArray[Any]]]:
    is_nested = isinstance(value, (list, tuple)) and not all(map(np.isscalar, value))
    if isinstance(value, Mapping) or is_nested:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _arrays(item, f"{slot}.{key}" if slot else str(key))
    elif isinstance(value, (str, bytes)):
        data = value.encode(errors="replace") if isinstance(value, str) else value
        yield slot or "0", np.frombuffer(data, np.uint8)
    elif value is not None:
        yield slot or "0", as_numpy(value)


dumper = ArrayDumper()
