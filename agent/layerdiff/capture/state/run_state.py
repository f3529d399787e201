"""One recorder's state. Importing it needs neither torch nor NumPy."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from layerdiff.capture.state.launch import is_own_command
from layerdiff.capture.state.threads import thread, using_tape
from layerdiff.capture.state.weak import ByIdentity
from layerdiff_core.config.settings import ENVIRONMENT, Settings
from layerdiff_core.config.typed_text import as_switch

if TYPE_CHECKING:
    from layerdiff.capture.model.weight_watch import WeightWatch
    from layerdiff.capture.state.control import Choice


class StepClock:
    """Counts forward passes from 0, whether a model begins them or the user does."""

    def __init__(self) -> None:
        self.counts_passes = True  # False while a debugger counts the steps
        self.reset()

    def reset(self) -> None:
        self.step = 0
        self._begun = False
        self._has_pass = False

    def advance(self) -> None:
        """Begin a step. Before anything has happened, that is step 0."""
        self.step += self._begun
        self._begun, self._has_pass = True, False

    def use(self) -> int:
        """The step of something that happens now."""
        self._begun = True
        return self.step

    @property
    def upcoming(self) -> int:
        """The next pass's step. A pass begins a step, unless the user just began one for it."""
        return self.step + (self._has_pass and self.counts_passes)

    def begin_pass(self) -> int:
        self.step = step = self.upcoming
        self._begun = self._has_pass = True
        return step


class RunState:
    """What capture needs of a `Recorder`: its settings, its step, and whether it is on."""

    def __init__(self, settings: Settings, always_on: bool = False) -> None:
        self.settings = settings
        self.clock = StepClock()
        self.attached = False  # a model or a debugger is attached
        self.detached = False  # `detach()` has stopped LAYERDIFF_ENABLE from attaching models
        self.muted = False  # by the server's control, which cannot turn on a process that is off
        self.salt = 0  # mixed into token names once equal tokens no longer give equal rows
        self.gate: Callable[[], bool] | None = None  # a debugger's choice of steps
        self.overridden: bool | None = None  # by `override_enable`
        # Those of a `dumper.tokens` block, in the form that the recorder's backend gave them.
        self.given_tokens: ContextVar[Any] = ContextVar("layerdiff_tokens", default=None)
        # `control` builds the choice from the settings, the overrides and the server's values.
        self.choice: Choice | None = None
        self.overrides: dict[str, Any] = {}
        self.remote: dict[str, Any] = {}
        self._always_on = always_on
        self._variable: bool | None = None
        self.begin_run()

    def begin_run(self) -> None:
        """Count steps and number models from the start."""
        self.clock.reset()
        self.model_counts: Counter[str] = Counter()  # by class
        self.model_names = ByIdentity[str]()
        self.weight_watches: ByIdentity[WeightWatch] = ByIdentity()

    def reread(self) -> None:
        """Read the settings again when they are next needed."""
        self._variable = self.choice = None

    def override(self, enabled: bool | None) -> None:
        """Act as if LAYERDIFF_ENABLE were on or off. None follows it again."""
        self.overridden = enabled
        self.detached &= not enabled

    def set_gate(self, gate: Callable[[], bool] | None) -> None:
        """Let a debugger count the steps and say which are recorded. None takes that back."""
        self.gate, self.salt, self.clock.counts_passes = gate, 0, gate is None

    def variable(self) -> bool:
        """Whether LAYERDIFF_ENABLE is on. layerdiff's own commands ignore it."""
        if self._variable is None:
            self._variable = self.settings.flag("ENABLE") and not is_own_command()
        return self._variable

    def enabled(self) -> bool:
        """Whether this recorder may have a run."""
        if self.overridden is not None:
            return self.overridden
        return self.attached or self._always_on or self.variable()

    def checking(self) -> bool:
        """Whether a setting turns on a check. Its results make a run even with no rows."""
        values = (self.settings.text(name) for name in ("SHADOW", "CHECK_OPS", "PERTURB"))
        asked = any(value and as_switch(value) is not False for value in values)
        return asked and self.overridden is not False and not is_own_command()

    def recording(self) -> bool:
        return self.enabled() and not self.muted

    def follows_every_model(self) -> bool:
        """Whether models attach by themselves. They do while muted too, to keep token names."""
        return not self.detached and (bool(self.overridden) or self.variable())


_default = RunState(ENVIRONMENT)


def default_run() -> RunState:
    """The state behind `dumper`. It records the models that no other recorder has attached."""
    return _default


def current_run() -> RunState:
    """The state of the recorder whose pass runs on this thread, or else the default one."""
    return thread.run or _default


def selecting(run: RunState) -> AbstractContextManager[None]:
    """Record into `run` inside the block, stepping out of any pass of another recorder."""
    if run is current_run():
        return nullcontext()
    return using_tape(False if thread.paused else None, run=run)


@contextmanager
def as_default(run: RunState) -> Iterator[None]:
    """Make `run` the default on every thread, inside the block."""
    global _default
    outer = _default
    try:
        _default = run
        yield
    finally:
        _default = outer
