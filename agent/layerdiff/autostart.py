"""Imported by the .pth file when Python starts. It waits for torch, and never imports it."""

import os

from layerdiff.capture.state import launch
from layerdiff.capture.state.switches import switches
from layerdiff.import_hook import when_imported

_TASK = "LAYERDIFF_INTERNAL_ISOLATE"  # `isolation.task` imports too much to name it


def _start_recording() -> None:
    from layerdiff.install import install

    install()


def _start_checks() -> None:
    from layerdiff.checks import from_environment

    from_environment()


def _start_isolating() -> None:
    from layerdiff.isolation.worker import start_from_file

    start_from_file(os.environ[_TASK])


if switches.variable():
    launch.join()
    when_imported("torch", _start_isolating if _TASK in os.environ else _start_recording)
if switches.checking():
    launch.join()
    when_imported("torch", _start_checks)
