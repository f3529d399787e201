"""A progress bar on standard error."""

import sys
import time

_CELLS = 30
_TERMINAL_SECONDS = 0.1
_LOG_SECONDS = 10.0  # a log gets whole lines, and few


class ProgressBar:
    """Call it with a fraction. With `transient`, quick work shows nothing and leaves nothing."""

    def __init__(self, label: str, *, transient: bool = False) -> None:
        self._label = label
        self._transient = transient
        self._terminal = sys.stderr.isatty()
        self._next = time.monotonic() + (0.3 if self._terminal else _LOG_SECONDS) * transient
        self._shown = ""

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error is None and not self._transient:
            self._draw(1.0)
        if self._terminal and self._shown:
            sys.stderr.write(f"\r{' ' * len(self._shown)}\r" if self._transient else "\n")
            sys.stderr.flush()

    def __call__(self, fraction: float) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + (_TERMINAL_SECONDS if self._terminal else _LOG_SECONDS)
            self._draw(min(max(fraction, 0.0), 1.0))

    def _draw(self, fraction: float) -> None:
        line = f"{self._label} [{'#' * int(fraction * _CELLS):.<{_CELLS}}] {int(100 * fraction):3}%"
        if line != self._shown:
            self._shown = line
            sys.stderr.write(f"\r{line}" if self._terminal else f"{line}\n")
            sys.stderr.flush()
