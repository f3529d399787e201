"""What the three checks share: choose a call, copy its inputs, run it again, compare, record."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.utils._python_dispatch import _disable_current_modes

from layerdiff.capture.state.run_state import current_run
from layerdiff.recorder import session
from layerdiff.rerun.call import Call, Products, Way
from layerdiff.rerun.errors import Unchecked
from layerdiff.tools.checks.log import Log
from layerdiff.tools.checks.outcome import Outcome
from layerdiff.tools.checks.reporter import Reporter
from layerdiff.tools.checks.reproducer import save_reproducer
from layerdiff.tools.checks.results import CheckResult, describe
from layerdiff_core.config.steps import Steps
from layerdiff_core.config.typed_text import printable
from layerdiff_core.events import CheckName
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.models.report import OperatorClass
from layerdiff_core.notices import warn_once
from layerdiff_core.numerics import operator_classes

Place = str | os.PathLike[str] | None
StepChoice = str | Steps | None
Tolerance = float | Mapping[torch.dtype, float] | None

_MOST_REPRODUCERS = 20
_MOST_ANNOUNCEMENTS = 20
_MESSAGE_LENGTH = 500
_Self = TypeVar("_Self", bound="Check")


class _Thread(threading.local):
    checking = False


_thread = _Thread()


def is_off_limits() -> bool:
    """Whether what runs now is not the model's own eager work."""
    if torch.compiler.is_compiling() or _thread.checking or session.is_capturing():
        return True
    capturing_graph = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(capturing_graph or torch._C._get_tracing_state())


class Check:
    """Use it in a `with` block, or call `start` and `stop`."""

    name: CheckName
    _trusted = Way(reference=True)  # how it computes what a call should have returned

    def __init__(
        self,
        *,
        steps: StepChoice,
        tolerance: Tolerance,
        log: Place,
        reproducers: Place,
        classes: Mapping[str, OperatorClass] | None = None,
        labels: dict[str, str] | None = None,
    ) -> None:
        _validate(tolerance, classes or {})
        text = "" if steps is None else str(steps)
        self._steps = steps if isinstance(steps, Steps) else Steps.parse(text)
        self._tolerance, self._classes = tolerance, classes
        self._log = None if log is None else Log(log, {"check": self.name} | (labels or {}))
        self._reproducers = (
            None if reproducers is None else Path(reproducers).expanduser().absolute()
        )
        self._results: dict[tuple[str, str], CheckResult] = {}
        self._severities: dict[tuple[str, str], tuple[bool, float]] = {}
        self._skipped: dict[tuple[str, str, str], CheckResult] = {}
        self._reporter = Reporter(self.name)
        self._undo: contextlib.ExitStack | None = None
        self._passes = -1
        self._troubles = 0
        self._announces = False  # print the first failures to stderr

    @property
    def results(self) -> list[CheckResult]:
        """One for each module, or operator in a module, that was compared or met an error."""
        return list(self._results.values())

    @property
    def failures(self) -> list[CheckResult]:
        return [result for result in self.results if not result.passed]

    @property
    def skipped(self) -> list[CheckResult]:
        """The calls that were left unchecked, counted by reason."""
        return list(self._skipped.values())

    @property
    def passed(self) -> bool:
        """False if nothing was compared."""
        return bool(self._results) and not self.failures

    def __str__(self) -> str:
        failures, skipped = self.failures, sum(result.calls for result in self.skipped)
        counts = f"{len(self._results) - len(failures)} passed, {len(failures)} did not"
        head = f"{self.name}: {counts if self._results else 'nothing was compared'}"
        return "\n  ".join([f"{head}, {skipped} calls skipped", *map(str, failures)])

    def start(self: _Self) -> _Self:
        if self._undo is not None:
            raise RuntimeError(f"This {self.name} check is running already. Stop it first.")
        with contextlib.ExitStack() as undo:
            if self._log:
                self._log.open()
            self._install(undo)
            self._undo = undo.pop_all()
        return self

    def stop(self) -> None:
        undo, self._undo = self._undo, None
        if undo is None:
            return
        undo.close()
        self._reporter.close()
        if self._log:
            for result in self.skipped:
                self._log.write(result)
        if not self._results:
            message = (
                f"{self.name} compared nothing. The check's `skipped` gives the reasons. If that "
                "is empty, the model did not run, or ran compiled."
            )
            warn_once(f"nothing compared by {self.name}", message)

    def __enter__(self: _Self) -> _Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _install(self, undo: contextlib.ExitStack) -> None:
        raise NotImplementedError

    def _examine(self, call: Call) -> Outcome:
        raise NotImplementedError

    def _replacement(self, call: Call, outcome: Outcome) -> Products | None:
        """What goes downstream in place of the call's result, if anything."""
        return None

    @property
    def _step(self) -> int:
        by_recording = current_run().enabled() or self._passes < 0
        return session.current_step() if by_recording else self._passes

    def _is_due(self) -> bool:
        return self._step in self._steps

    def _count_passes(self, model: Module, undo: contextlib.ExitStack) -> None:
        def count(module: Module, call: Callable[[], Any], *_: Any) -> Any:
            self._passes += not is_off_limits()
            return call()

        undo.callback(session.observe(count, model))

    @contextlib.contextmanager
    def _working(self, module: str, op: str = "") -> Iterator[None]:
        """The check's own work. Nothing in it is recorded, checked, or raised to the model."""
        _thread.checking = True
        try:
            with session.paused(), _disable_current_modes():
                yield
        except Unchecked as reason:
            self._skip(module, op, str(reason))
        except Exception as error:
            pass_on_interrupt(error)
            self._error(module, op, error)
        finally:
            _thread.checking = False

    def _judge(self, call: Call, quiet: bool = False) -> Products | None:
        """Examine and record a finished call. With `quiet`, only a failure counts."""
        fixed = self._tolerance
        fixed = fixed.get(call.precision.coarsest) if isinstance(fixed, Mapping) else fixed
        call.precision = replace(call.precision, fixed=fixed)
        outcome = self._examine(call)
        if quiet and outcome.passed:
            return None
        self._record(call, outcome)
        return self._replacement(call, outcome)

    def _record(self, call: Call, outcome: Outcome) -> None:
        key = call.module, call.op
        result = self._results.get(key) or CheckResult(call.module, call.op)
        if not result.cls and not call.op:
            result.operator_class = operator_classes.classify(call.module, call.cls, self._classes)
        result.cls = call.cls
        is_worst = key not in self._severities or outcome.severity > self._severities[key]
        if is_worst and not (outcome.passed and result.status == "error"):
            describe(result, outcome, self._step)
            self._severities[key] = outcome.severity
        self._results[key] = result
        result.calls += 1
        result.failed_calls += not outcome.passed
        self._reporter.add(result, "passed" if outcome.passed else "failed")
        if not outcome.passed and result.failed_calls == 1:
            self._save(result, call, outcome)
            self._tell(result, call)

    def _skip(self, module: str, op: str, reason: str) -> None:
        key = module, op, reason
        if key not in self._skipped:
            self._skipped[key] = CheckResult(module, op, "skipped", step=self._step, message=reason)
        self._skipped[key].calls += 1
        self._reporter.add(self._skipped[key], "skipped")

    def _error(self, module: str, op: str, error: Exception) -> None:
        result = self._results.setdefault((module, op), CheckResult(module, op))
        result.calls += 1
        if result.status == "passed":
            message = f"the check itself raised {type(error).__name__}: {error}"
            result.status, result.message = "error", printable(message[:_MESSAGE_LENGTH])
            result.step, result.metrics, result.grade = self._step, {}, None
            self._tell(result, None)
        self._reporter.add(result, "error")

    def _tell(self, result: CheckResult, call: Call | None) -> None:
        self._troubles += 1
        if self._log:
            self._log.write(result, call)
        if self._announces and self._troubles <= _MOST_ANNOUNCEMENTS:
            warn_once(f"{self.name}: {result}")

    def _save(self, result: CheckResult, call: Call, outcome: Outcome) -> None:
        if self._reproducers is None or self._troubles >= _MOST_REPRODUCERS:
            return
        if outcome.product.startswith("gradient"):  # the script replays a forward call
            return
        try:
            expected = call.whole_result(replace(self._trusted, wide=True))
            limit = outcome.limit if outcome.rows else call.precision.tolerance(torch.float32)
            result.reproducer = str(
                save_reproducer(
                    self._reproducers, call, expected, outcome.product, limit, str(result)
                )
            )
        except Exception as error:  # the failure is reported without it
            pass_on_interrupt(error)
            warn_once(f"reproducer {type(error)}", f"Cannot save a reproducer: {error}")


def _validate(tolerance: Tolerance, classes: Mapping[str, OperatorClass]) -> None:
    limits = tolerance.values() if isinstance(tolerance, Mapping) else [tolerance]
    if any(limit is not None and not limit > 0 for limit in limits):
        raise ValueError(f"tolerance is {tolerance}. Give a relative error above 0, such as 0.01.")
    for rule, operator_class in classes.items():
        if operator_class not in operator_classes.HEADLINE:
            raise ValueError(f"{rule!r} is given the class {operator_class!r}. Use A, B, C or D.")
        operator_classes.classify("", "", {rule: operator_class})  # raises if it is no rule
