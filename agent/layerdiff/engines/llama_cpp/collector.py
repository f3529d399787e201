"""Runs beside a command, and records the llama.cpp processes among it and its children."""

import mmap
import os
import secrets
import selectors
import shutil
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from layerdiff.capture.state.run_state import RunState, selecting
from layerdiff.capture.stream import writer
from layerdiff.engines.llama_cpp import INTERLEAVED, LIBRARY
from layerdiff.engines.llama_cpp.refusal import refuse
from layerdiff_core.config.settings import INTERNAL_PREFIX, Settings

if TYPE_CHECKING:
    from layerdiff.engines.llama_cpp.program import Models, Program

# Reading seldom keeps this process off the program's cores. The program wakes it for a question.
_POLL_SECONDS = 0.1
_SMALLEST_RING = 1 << 16
_HANDSHAKE_SECONDS = 5.0
_NEEDS_COMPILER = "On Linux, install a C compiler and then install layerdiff again."


class Collector:
    """Start the command with `environment()`, and leave the `with` block once it has ended."""

    def __init__(self, settings: Settings) -> None:
        self._run = RunState(settings.frozen(), always_on=True)
        self._name = f"layerdiff-{secrets.token_hex(16)}"
        self._is_available = sys.platform == "linux" and LIBRARY.exists()
        self._selector = selectors.DefaultSelector()
        self._programs: dict[socket.socket, Program] = {}
        self._listener: socket.socket | None = None
        self._models: Models | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="layerdiff-")
        self._thread = threading.Thread(target=self._work, name="llama.cpp", daemon=True)
        self._stop, self._stopped = socket.socketpair()

    def __enter__(self) -> "Collector":
        self._selector.register(self._stopped, selectors.EVENT_READ)
        if self._is_available:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(f"\0{self._name}")
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.close()
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        if self._models is not None:
            self._models.finish()
        writer.close(self._run)
        self._folder.cleanup()

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        if not self._is_available:
            return dict(given)
        library = LIBRARY
        if set(str(library)) & set(" :"):  # LD_PRELOAD is split at both
            (library := Path(self._folder.name, LIBRARY.name)).symlink_to(LIBRARY)
        keeps_whole = bool(self._run.settings.rules("FULL"))
        size = max(self._run.settings.size("QUEUE_BYTES"), _SMALLEST_RING)
        preloaded = [
            each for each in given.get("LD_PRELOAD", "").split(":") if each != str(library)
        ]
        return dict(given) | {
            "LD_PRELOAD": ":".join(filter(None, [*preloaded, str(library)])),
            f"{INTERNAL_PREFIX}TAP": f"{size} {keeps_whole:d} {self._name}",
            f"{INTERNAL_PREFIX}INTERLEAVED": f" {' '.join(INTERLEAVED)} ",
        }

    def examine(self, program: str) -> str | None:
        """Say at once if the program holds llama.cpp in a way that cannot be recorded, and why."""
        try:
            with (
                open(shutil.which(program) or program, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                is_shared = data[:2] != b"#!" and data.find(b"libllama.so") >= 0
                # Only llama.cpp's library has this pattern of a tensor's name.
                is_static = data[:2] != b"#!" and not is_shared and data.find(b"blk.%d.attn_q") >= 0
        except (OSError, ValueError):
            return None
        with selecting(self._run):
            if is_static:
                refuse(reason := f"{Path(program).name} is linked statically")
            elif is_shared and not self._is_available:
                refuse(reason := "the library for it was not built", _NEEDS_COMPILER)
            else:
                return None
        return reason

    def _work(self) -> None:
        with selecting(self._run):
            is_last = False
            while not is_last:
                ready = self._selector.select(_POLL_SECONDS if self._programs else None)
                is_last = any(key.fileobj is self._stopped for key, _ in ready)
                self._accept()
                for connection in list(self._programs):
                    self._read(connection)

    def _accept(self) -> None:
        while self._listener is not None:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            # Any user can connect to an abstract socket.
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            descriptors: list[int] = []
            with suppress(OSError):
                if struct.unpack("3i", peer)[1] == os.geteuid():
                    connection.settimeout(_HANDSHAKE_SECONDS)
                    descriptors = socket.recv_fds(connection, 1, 1)[1]
            program = self._program(descriptors[0]) if descriptors else None
            if program is None:
                connection.close()
                continue
            connection.setblocking(False)
            self._programs[connection] = program
            self._selector.register(connection, selectors.EVENT_READ)

    def _program(self, descriptor: int) -> "Program | None":
        """Only now is `gguf` imported, since other commands do not need it."""
        try:
            from layerdiff.engines.llama_cpp.channel import Channel
            from layerdiff.engines.llama_cpp.program import Models, Program

            self._models = self._models or Models(self._run)
            return Program(Channel(descriptor), self._models)
        except ImportError as error:
            refuse(f"{error.name} is not installed", 'Install layerdiff with its extra "gguf".')
            return None
        finally:
            os.close(descriptor)

    def _read(self, connection: socket.socket) -> None:
        has_ended = True
        try:
            has_ended = not connection.recv(4096)
        except BlockingIOError:
            has_ended = False
        except OSError:
            pass
        try:
            self._programs[connection].read()
        except Exception as error:  # the program goes on, and stops writing
            refuse(f"of an error in the agent ({error!r})", "Please report it.")
            has_ended = True
        if has_ended:
            self._selector.unregister(connection)
            del self._programs[connection]
            connection.close()
