"""Whether recording is on: the variable, the code's override, `attach`, and the server."""

import os
import sys

from layerdiff_core import settings
from layerdiff_core.typed_text import as_switch

override: bool | None = None  # dumper.override_enable
remote: bool | None = None  # live control; it can only mute, or undo its own muting
attached = False  # some model was given to dumper.attach
detached = False  # dumper.detach() ended the recording of models that attach by themselves
_variable: bool | None = None


def read_variable() -> None:
    global _variable
    _variable = settings.flag("LAYERDIFF_ENABLE") and not is_own_command()


def variable() -> bool:
    if _variable is None:
        read_variable()
    return bool(_variable)


def enabled() -> bool:
    """Whether this process may have a run."""
    return (attached or variable()) if override is None else override


def checking() -> bool:
    """Whether a variable asks for a check, whose results make a run of their own."""
    values = (settings.text(name) for name in ("SHADOW", "CHECK_OPS", "PERTURB"))
    asked = any(value and as_switch(value) is not False for value in values)
    return asked and override is not False and not is_own_command()


def recording() -> bool:
    return enabled() and remote is not False


def follows_every_model() -> bool:
    """Tokens are followed while muted too, so that names are right when recording resumes."""
    return not detached and (bool(override) or variable())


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
