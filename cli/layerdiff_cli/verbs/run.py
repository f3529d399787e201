"""`layerdiff run`."""

import argparse
import os
import signal
import subprocess
import tempfile
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from layerdiff.engines.llama_cpp.collector import Collector
from layerdiff_cli import common
from layerdiff_core.config import settings
from layerdiff_core.errors import ConfigurationError
from layerdiff_core.notices import notify

_NOT_FOUND, _NOT_RUNNABLE, _KILLED = 127, 126, 128  # as in a shell
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# A signal to the whole group has reached the command too, and llama-server aborts at a second one.
_GRACE_SECONDS = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the run's name; default: LAYERDIFF_RUN, or a generated one")
    common.add_project(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the command to record"
    )


def run(args: argparse.Namespace) -> int:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise ConfigurationError("Give the command after --: layerdiff run -- python script.py")
    chosen = {"RUN": args.name, "PROJECT": args.project}
    chosen["LAUNCH_ID"] = settings.given("LAUNCH_ID") or uuid.uuid4().hex
    os.environ.update({settings.PREFIX + key: value for key, value in chosen.items() if value})
    with tempfile.TemporaryDirectory(prefix="layerdiff-") as folder:
        recorded = Path(folder, "recorded")
        os.environ[settings.RECORDED_VARIABLE] = str(recorded)
        with Collector(settings.ENVIRONMENT) as collector:
            environment = collector.environment(os.environ | {"LAYERDIFF_ENABLE": "1"})
            received = _catch_signals()
            try:
                process = subprocess.Popen(words, env=environment, close_fds=False)
            except OSError as error:
                notify(f'Cannot start "{words[0]}": {error.strerror}.')
                return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
            collector.examine(words[0])
            code = _wait(process, received)
        if not recorded.exists():
            notify(
                "Nothing was recorded. No model ran in llama.cpp's shared library, or in a Python "
                "that has layerdiff installed."
            )
    return code if code >= 0 else _KILLED - code


def _catch_signals() -> list[int]:
    """Collect signals from now on. This process outlives the command, to finish the run."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if not (number == signal.SIGINT and _has_terminal()):  # Ctrl-C reaches the command itself
            received.append(number)

    for name in _PASSED_ON:
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, note)
    return received


def _wait(process: subprocess.Popen[bytes], received: list[int]) -> int:
    waiting = threading.Thread(target=process.wait)
    waiting.start()
    while waiting.is_alive():
        due = [received.pop(0) for _ in range(len(received))]
        waiting.join(_GRACE_SECONDS)
        for number in due:
            process.send_signal(number)  # it does nothing once the command has ended
    return process.returncode


def _has_terminal() -> bool:
    with suppress(OSError, AttributeError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return os.name == "nt"
