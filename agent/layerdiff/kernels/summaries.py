"""What the background thread needs of summaries, however they were made."""

from typing import Protocol

from layerdiff_core.rows import Rows


class Summaries(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """The host memory that they hold until they are collected."""

    def collect(self) -> tuple[Rows, Rows]:
        """The `ROW` and `TOP` arrays, once. It may wait for the device."""
