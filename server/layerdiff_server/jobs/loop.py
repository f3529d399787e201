"""A background thread that repeats one step and outlives its errors."""

import logging
import threading
from collections.abc import Callable

from layerdiff_server.errors import UnavailableError

log = logging.getLogger("layerdiff")

_SECONDS_AFTER_ERROR = 2.0


class Loop:
    def __init__(self, name: str, step: Callable[[], object], pause: float) -> None:
        """A step that returns something true has more to do, and runs again at once."""
        self._step, self._pause = step, pause
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"layerdiff-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                if not self._step():
                    self._woken.wait(self._pause)
                    self._woken.clear()
                continue
            except UnavailableError as error:
                log.warning("%s will try again. %s", self._thread.name, error)
            except Exception:
                log.exception("%s will try again.", self._thread.name)
            self._stopped.wait(_SECONDS_AFTER_ERROR)
