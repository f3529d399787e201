"""Whether recording is on: the variable, the code's override, `attach`, and the server."""

import os
import sys
from collections.abc import Callable

from layerdiff_core import settings
from layerdiff_core.typed_text import as_switch


class Switches:
    def __init__(self) -> None:
        self.attached = False  # some model was given to dumper.attach
        self.salt = 0  # mixed into token names once equal tokens no longer mean equal rows
        self._override: bool | None = None
        self._muted = False
        self._detached = False
        self._variable: bool | None = None
        self._gate: Callable[[], bool] | None = None

    def read_variable(self) -> None:
        self._variable = settings.flag("LAYERDIFF_ENABLE") and not is_own_command()

    def override(self, enabled: bool | None) -> None:
        """Act as if the variable were on or off. None follows it again."""
        self._override = enabled
        self._detached &= not enabled

    @property
    def overridden(self) -> bool | None:
        return self._override

    def set_attached(self, attached: bool) -> None:
        self.attached = attached

    def detach_all(self) -> None:
        """Stop following the models that attach by themselves."""
        self._detached = True

    def mute(self, muted: bool) -> None:
        """For the server's control, which can never turn on a process that is off."""
        self._muted = muted

    def set_gate(self, gate: Callable[[], bool] | None) -> None:
        """Let a debugger count the steps and say which are recorded. None takes that back."""
        self._gate, self.salt = gate, 0

    def set_salt(self, salt: int) -> None:
        self.salt = salt

    def variable(self) -> bool:
        if self._variable is None:
            self.read_variable()
        return bool(self._variable)

    def enabled(self) -> bool:
        """Whether this process may have a run."""
        return (self.attached or self.variable()) if self._override is None else self._override

    def checking(self) -> bool:
        """Whether a variable asks for a check, whose results make a run of their own."""
        values = (settings.text(name) for name in ("SHADOW", "CHECK_OPS", "PERTURB"))
        asked = any(value and as_switch(value) is not False for value in values)
        return asked and self._override is not False and not is_own_command()

    def recording(self) -> bool:
        return self.enabled() and not self._muted

    def gate_is_open(self) -> bool:
        return self._gate is None or self._gate()

    def passes_count_steps(self) -> bool:
        return self._gate is None

    def follows_every_model(self) -> bool:
        """Tokens are followed while muted too, so that names are right when recording resumes."""
        return not self._detached and (bool(self._override) or self.variable())


switches = Switches()


def is_own_command() -> bool:
    """Whether this process is `layerdiff ...` or `python -m layerdiff_client ...`."""
    words = iter(sys.orig_argv[1:])
    for word in words:
        if word == "-m":
            return next(words, "").partition(".")[0] in ("layerdiff", "layerdiff_client")
        if word in ("-W", "-X"):
            next(words, "")
        elif word == "-c":
            return False
        elif not word.startswith("-"):
            return os.path.basename(word) in ("layerdiff", "layerdiff.exe")
    return False
