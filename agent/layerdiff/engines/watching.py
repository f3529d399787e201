"""Applies an engine's table of patches, in a way that can never break the engine."""

import functools
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from layerdiff.capture.hooks import passes
from layerdiff.capture.state import control
from layerdiff.capture.stream import writer
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.patches import Patch, Table
from layerdiff.import_hook import when_imported
from layerdiff_core.interrupts import pass_on_interrupt

# A watcher gets the method's arguments, and runs up to its one `yield` before the call. It is then
# sent the result, or None if the call raised.
Watching = Generator[None, Any, None]


def comes_from(package: str, value: object) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


class Engine:
    """One installed engine: the patches that are in place, and what is lost without the others."""

    def __init__(self, table: Table, adapter: object) -> None:
        self._table, self._adapter = table, adapter
        self._classes: dict[Patch, type] = {}  # of the patches that are in place
        self._gaps: dict[str, tuple[str, str, bool]] = {}  # the arguments of `report_unseen`
        self._told: dict[str, tuple[str, str]] = {}  # by loss

    def apply(self) -> None:
        """Apply each patch once its module is imported."""
        for patch in self._table.patches:
            when_imported(patch.cls.partition(":")[0], functools.partial(self._apply, patch))

    def follow(self, instance: object) -> None:
        """Patch a subclass too. A platform may override a method without calling the base's."""
        for patch, cls in self._classes.items():
            if isinstance(instance, cls):
                self._wrap(type(instance), patch)

    def has(self, watcher: str) -> bool:
        return any(patch.watcher == watcher for patch in self._classes)

    def has_lost(self, loss: str) -> bool:
        return loss in self._gaps

    def lose(self, loss: str, cause: str | Exception, blocks: bool = True) -> None:
        """Note what an unexpected engine costs for as long as it runs."""
        self._gaps.setdefault(loss, (*self._words(loss, cause), blocks))

    def lose_now(self, loss: str, cause: str | Exception) -> None:
        """Report what one step or request lost. A later run of the process is not affected."""
        report_unseen(*self._words(loss, cause), blocks=True)

    def leave_out(self, reason: str, fix: str, blocks: bool = True) -> None:
        """Note work that goes unseen for as long as the engine runs."""
        self._gaps[reason] = reason, fix, blocks

    def report(self) -> None:
        """Call it at each step. One process can hold many runs, and each must list the gaps."""
        for reason, fix, blocks in tuple(self._gaps.values()):
            report_unseen(reason, fix, blocks=blocks)

    @contextmanager
    def risking(self, loss: str, blocks: bool = True) -> Iterator[None]:
        """An error in the block costs `loss`, and nothing else."""
        try:
            yield
        except Exception as error:
            pass_on_interrupt(error)
            self.lose(loss, error, blocks)

    def _words(self, loss: str, cause: str | Exception) -> tuple[str, str]:
        """The reason and the fix. Only a loss's first cause is told, so a run gets one line."""
        if loss not in self._told:
            table = self._table
            reason = (
                f"{table.name} {table.version} is not laid out as expected ({_named(cause)}), "
                f"so {loss}."
            )
            self._told[loss] = reason, f"Use {table.supported}, or upgrade layerdiff."
        return self._told[loss]

    def _apply(self, patch: Patch) -> None:
        module, _, name = patch.cls.partition(":")
        with self.risking(patch.loss, patch.blocks):
            cls = getattr(sys.modules[module], name)
            self._wrap(cls, patch)
            self._classes[patch] = cls

    def _wrap(self, cls: type, patch: Patch) -> None:
        method, watcher = getattr(cls, patch.method), getattr(self._adapter, patch.watcher)
        if getattr(method, "_layerdiff_watcher", None) == watcher:
            return

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            steps = result = None
            try:
                steps = watcher(*args, **kwargs)
                next(steps)
            except Exception as error:
                self._fail(patch, error)
            try:
                result = method(*args, **kwargs)
                return result
            finally:
                self._finish(patch, steps, result)

        call._layerdiff_watcher = watcher  # type: ignore[attr-defined]
        setattr(cls, patch.method, call)

    def _finish(self, patch: Patch, steps: Watching | None, result: object) -> None:
        try:
            if steps is not None:
                steps.send(result)
        except StopIteration:
            pass
        except Exception as error:
            self._fail(patch, error)

    def _fail(self, patch: Patch, error: Exception) -> None:
        pass_on_interrupt(error)
        self.lose(patch.loss, error, patch.blocks)
        with self.risking(patch.loss, patch.blocks):
            self.report()


class WeightReads:
    """The background thread reads a device's weights after a run's first pass.

    An engine that sleeps unmaps them, and a read of unmapped memory kills its process.
    """

    def __init__(self) -> None:
        self._waited_for: object = None

    def finish(self) -> None:
        writer.flush(0)

    def finish_if_new(self) -> None:
        """Call it after each step where the engine's sleep cannot be watched."""
        origin = passes.latest.origin
        if origin and control.records(origin.step) and writer.current() is not self._waited_for:
            self._waited_for = writer.current()
            self.finish()


def _named(cause: str | Exception) -> str:
    """These errors name only code. Any other's message could quote a prompt."""
    if isinstance(cause, str | AttributeError | ImportError | TypeError):
        return str(cause)
    return type(cause).__name__
