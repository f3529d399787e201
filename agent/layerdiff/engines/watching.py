"""Watching an engine's own methods, in a way that can never break them."""

import functools
import sys
from collections.abc import Callable, Generator
from importlib import metadata
from typing import Any

from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.import_hook import when_imported
from layerdiff_core.interrupts import pass_on_interrupt

# It is given the method's arguments, runs up to its one `yield` before the call, and is sent the
# result after it: None if the call raised.
Watching = Generator[None, Any, None]
Watcher = Callable[..., Watching]


def comes_from(package: str, value: object) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


class Engine:
    """One installed engine, and whether its internals still look as its adapter expects."""

    def __init__(self, name: str, package: str, tested: str, fallback: str) -> None:
        self.name = name
        self.understood = True
        self._package, self._tested, self._fallback = package, tested, fallback

    @property
    def version(self) -> str:
        try:
            return metadata.version(self._package)
        except metadata.PackageNotFoundError:
            return "of unknown version"

    def give_up(self, cause: object) -> None:
        if self.understood:
            self.understood = False
            report_unseen(
                f"{self.name} {self.version} is not laid out as expected ({cause}), "
                f"so {self._fallback}.",
                f"Use {self.name} {self._tested}, or upgrade layerdiff.",
            )

    def watch(self, module: str, cls: str, /, **watchers: Watcher) -> None:
        """Watch methods of a class, by name, from when its module is imported."""

        def attach() -> None:
            try:
                self.watch_class(getattr(sys.modules[module], cls), **watchers)
            except AttributeError as error:
                pass_on_interrupt(error)
                self.give_up(error)

        when_imported(module, attach)

    def watch_class(self, cls: type, **watchers: Watcher) -> None:
        for name, watcher in watchers.items():
            method = getattr(cls, name)
            if getattr(method, "_layerdiff_watcher", None) != watcher:
                setattr(cls, name, self._watched(method, watcher))

    def _watched(self, method: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            steps = result = None
            try:
                steps = watcher(*args, **kwargs)
                next(steps)
            except Exception as error:
                pass_on_interrupt(error)
                self.give_up(repr(error))
            try:
                result = method(*args, **kwargs)
                return result
            finally:
                self._finish(steps, result)

        call._layerdiff_watcher = watcher  # type: ignore[attr-defined]
        return call

    def _finish(self, steps: Watching | None, result: object) -> None:
        try:
            if steps is not None:
                steps.send(result)
        except StopIteration:
            pass
        except Exception as error:
            pass_on_interrupt(error)
            self.give_up(repr(error))
