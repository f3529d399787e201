"""Imported by the .pth file when Python starts. It waits for torch, and never imports it."""

from layerdiff.capture.state import launch
from layerdiff.capture.state.switches import switches
from layerdiff.import_hook import when_imported


def _start_recording() -> None:
    from layerdiff.install import install

    install()


def _start_checks() -> None:
    from layerdiff.checks import from_environment

    from_environment()


if switches.variable():
    launch.join()
    when_imported("torch", _start_recording)
if switches.checking():
    launch.join()
    when_imported("torch", _start_checks)
