"""Recording a run of its own from inside a program, whatever the program records besides."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.nn import Module

from layerdiff.capture.model import models
from layerdiff.capture.model.inspection import uncompiled
from layerdiff.capture.state import control
from layerdiff.capture.state.switches import switches
from layerdiff.capture.state.threads import clock
from layerdiff.capture.stream import writer
from layerdiff.dumping import dumper
from layerdiff_core import settings

# Left in the shell by another launch, these would thin the run or send it elsewhere.
_CLEARED = ("STEPS", "SAMPLE", "THIN", "FILTER", "TAGS", "SERVER", "PRIVACY_KEY", "CONSOLE")
QUIET = settings.INTERNAL_PREFIX + "QUIET"


def private_variables(store: Path, name: str) -> dict[str, str | None]:
    """For a run that stays in the spool of `store`. None removes a variable."""
    own = {"DIR": str(store), "RUN": name, "LAUNCH_ID": uuid.uuid4().hex}
    values: dict[str, str | None] = dict.fromkeys(_CLEARED) | own
    return {settings.PREFIX + key: value for key, value in values.items()} | {QUIET: "1"}


@contextmanager
def private_run(model: Module, variables: dict[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    root = uncompiled(model)
    attachment, was_on = models.attachments.get(root), switches.overridden
    try:
        _begin_anew(variables)
        switches.override(None)
        dumper.attach(model)
        yield
    finally:
        _begin_anew(before)
        switches.override(was_on)
        if attachment is None:
            dumper.detach(model)
            if (owner := models.known_owner(root)) is not None:
                owner.muted = False
        else:
            models.attachments.set(root, attachment)


def _begin_anew(variables: dict[str, str | None]) -> None:
    writer.close()
    clock.reset()
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    control.reread()
