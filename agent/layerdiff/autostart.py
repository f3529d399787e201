"""Imported by the .pth file when Python starts. It waits for torch, and never imports it."""

import os
from collections.abc import Callable

from layerdiff.capture.state import launch
from layerdiff.capture.state.run_state import default_run
from layerdiff.import_hook import when_imported

_TASK = "LAYERDIFF_INTERNAL_ISOLATE"  # `isolation.task` imports too much to name it
_started: set[Callable[[], None]] = set()


def _start_recording() -> None:
    from layerdiff.recorder.install import install

    install()


def _start_checks() -> None:
    from layerdiff.tools.checks import from_environment

    from_environment()


def _start_isolating() -> None:
    from layerdiff.tools.isolation.worker import start_from_file

    start_from_file(os.environ[_TASK])


def _start_isolating_onnx() -> None:
    import torch  # noqa: F401  # its own callback must end before this one imports the same code

    from layerdiff.tools.isolation.onnx_side import start_from_variable

    start_from_variable()


def start() -> None:
    """Attach if the variables ask for it. vLLM and SGLang also call this, as their plugin.

    That reaches workers which get their variables only after Python has started, as Ray's do.
    """
    run = default_run()
    if not _started:
        run.reread()
    recording = _start_isolating if _TASK in os.environ else _start_recording
    for begin, is_wanted in ((recording, run.variable()), (_start_checks, run.checking())):
        if is_wanted and begin not in _started:
            _started.add(begin)
            launch.join(run.settings)
            when_imported("torch", begin)
            if begin is _start_isolating:
                when_imported("layerdiff.arrays.onnx.session", _start_isolating_onnx)


start()
