"""What lies between one start() and its stop()."""

from collections.abc import Sequence

from layerdiff.capture.hooks import passes
from layerdiff.recorder import session
from layerdiff_core.config.json_files import ConfigError


class Window:
    """Counts forward passes from 0, and is open for those in the token range."""

    def __init__(self, token_range: Sequence[int] | None) -> None:
        self._range = None if token_range is None else _checked(token_range)
        self._latest: object = None
        self._count = 0

    def is_open(self) -> bool:
        if self._range is None:
            return True
        # Count each pass once. Capture asks again for a call that continues or follows it.
        if session.is_capturing() and passes.latest.origin is not self._latest:
            self._latest = passes.latest.origin
            self._count += 1
        return max(self._count - 1, 0) in self._range


def _checked(token_range: Sequence[int]) -> range:
    ends = token_range if isinstance(token_range, (list, tuple)) else ()
    if len(ends) != 2 or not all(type(end) is int for end in ends) or not 0 <= ends[0] <= ends[1]:
        raise ConfigError(
            f"token_range is {token_range!r}. Write the first and the last forward pass to "
            "record, counted from 0, such as [0, 3]."
        )
    return range(ends[0], ends[1] + 1)
