"""Imported by the .pth file when Python starts. It waits for torch, and never imports it."""

from layerdiff.capture import launch, switches
from layerdiff.import_hook import when_imported


def _start_recording() -> None:
    from layerdiff.capture import intercept

    intercept.install()


def _start_checks() -> None:
    from layerdiff.checks import from_environment

    from_environment()


if switches.variable():
    launch.join()
    when_imported("torch", _start_recording)
if switches.checking():
    launch.join()
    when_imported("torch", _start_checks)
