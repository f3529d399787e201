"""Starts an engine's command, finds where it listens, and stops it with all of its children."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from layerdiff.tools.check.command import Command
from layerdiff.tools.check.errors import CheckError, EngineError
from layerdiff_core.config.connection import Address
from layerdiff_core.config.typed_text import printable

_USUAL_PORTS = (8000, 30000, 8080)
_PORT_IN_LOG = re.compile(rb"https?://(?:[\w.-]+|\[[\w:]+\]):(\d{2,5})")
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LOG_LINES = 30
_STOP_SECONDS = 15.0


class EngineProcess:
    def __init__(self, command: Command, environment: Mapping[str, str], log: Path) -> None:
        self._command, self._log = command, log
        try:
            with log.open("wb") as output:
                self._process = subprocess.Popen(
                    command.words,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
        except OSError as error:
            raise CheckError(f'Cannot start "{command.words[0]}": {error.strerror}.') from None
        # Children are remembered, since one that outlives its parent leaves the tree.
        self._family = {psutil.Process(self._process.pid)}

    def check_alive(self) -> None:
        self._members()  # so that new children are remembered
        if (code := self._process.poll()) is None:
            return
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        raise EngineError(f"The engine {how}.")

    def activity(self) -> tuple[int, int, float]:
        """A value that changes for as long as the engine works, reads or writes to its log."""
        read, busy = 0, 0.0
        for member in self._members():
            with suppress(psutil.Error, AttributeError):  # macOS counts no reads
                busy += sum(member.cpu_times()[:2])
                read += member.io_counters().read_bytes
        return self._log.stat().st_size, read, round(busy)

    def address(self) -> Address | None:
        """Where it serves HTTP. Its other ports are never probed, as that could crash a worker."""
        listening = {}
        for member in self._members():
            with suppress(psutil.Error):
                connections = getattr(member, "net_connections", None) or member.connections
                for each in connections("tcp"):
                    if each.status == psutil.CONN_LISTEN:
                        listening[each.laddr.port] = each.laddr.ip
        logged = map(int, _PORT_IN_LOG.findall(self._log.read_bytes()))
        given = self._command.number("port")
        for port in [given] if given else [*_USUAL_PORTS, *reversed(list(logged))]:
            if host := listening.get(port):
                return Address.of_listener(host, port)
        return None

    def last_lines(self, count: int) -> list[str]:
        lines = _COLOURS.sub("", self._log.read_text("utf-8", errors="replace")).splitlines()
        return [printable(line)[:300] for line in [e for e in lines if e.strip()][-count:]]

    def stop(self) -> None:
        """Ask first, so that it can free its devices. A second Ctrl-C skips the wait."""
        members = self._members()
        try:
            self._send(signal.SIGTERM)
            deadline = time.monotonic() + _STOP_SECONDS
            while any(map(_is_running, members)) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            self._send(signal.SIGKILL)
            self._process.wait()

    def _send(self, number: int) -> None:
        group = self._process.pid
        for member in self._members():
            with suppress(psutil.Error, OSError):
                if os.getpgid(member.pid) != group:
                    member.send_signal(number)
        with suppress(OSError):
            os.killpg(group, number)

    def _members(self) -> list[psutil.Process]:
        alive = list(filter(_is_running, self._family))
        pids = {member.pid for member in alive}
        for member in alive:
            with suppress(psutil.Error):
                if member.ppid() not in pids:
                    self._family.update(member.children(recursive=True))
        return list(filter(_is_running, self._family))


@contextmanager
def running(command: Command, environment: Mapping[str, str], log: Path) -> Iterator[EngineProcess]:
    engine = EngineProcess(command, environment, log)
    try:
        yield engine
    except EngineError as error:
        time.sleep(0.5)  # a dying engine closes its port before it writes the cause
        error.log = engine.last_lines(_LOG_LINES)
        raise
    finally:
        engine.stop()


def require_free(address: Address) -> None:
    """Otherwise the traffic would go to whatever listens there already."""
    with suppress(OSError):
        port = address.port or (443 if address.scheme == "https" else 80)
        socket.create_connection((address.host, port), timeout=2).close()
        raise CheckError(
            f"Something already listens at {address}. Give the engine another port, or leave out "
            "the command and give --url to check that server."
        )


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
