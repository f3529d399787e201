"""A window of time over a run's passes."""

from dataclasses import dataclass
from datetime import datetime, timezone

from sqlalchemy import ColumnElement, and_, true

from layerdiff_server.errors import InvalidError

_Time = ColumnElement[float]


@dataclass(frozen=True)
class Window:
    """From `since` up to but without `until`, in Unix seconds. None leaves that end open."""

    since: float | None = None
    until: float | None = None

    @classmethod
    def between(cls, since: datetime | None, until: datetime | None) -> "Window":
        """A time with no zone is UTC."""
        start, stop = (
            time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp() if time else None
            for time in (since, until)
        )
        if start is not None and stop is not None and start > stop:
            raise InvalidError(f"since ({since}) is after until ({until}). Swap them.")
        return cls(start, stop)

    def __bool__(self) -> bool:
        return self.since is not None or self.until is not None

    def __contains__(self, time: float) -> bool:
        is_early = self.since is not None and time < self.since
        return not is_early and (self.until is None or time < self.until)

    def __str__(self) -> str:
        ends = (("from", self.since), ("before", self.until))
        return " and ".join(f"{word} {written(time)}" for word, time in ends if time is not None)

    def holds(self, first: _Time, last: _Time) -> ColumnElement[bool]:
        """SQL for whether all of a span lies in it."""
        return and_(
            true() if self.since is None else first >= self.since,
            true() if self.until is None else last < self.until,
        )

    def meets(self, first: _Time, last: _Time) -> ColumnElement[bool]:
        """SQL for whether some of a span lies in it."""
        return self.holds(last, first)


ALWAYS = Window()


def written(time: float) -> str:
    return f"{datetime.fromtimestamp(min(max(time, 0), 1e11), timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
