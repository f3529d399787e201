"""Lines on stderr. `warnings` raises in a host run with -W error, and `logging` is the host's."""

import difflib
import sys
from collections.abc import Iterable

from layerdiff_core.config.typed_text import printable
from layerdiff_core.interrupts import ignoring

_warned: set[str] = set()


def notify(message: str) -> None:
    # A daemon's stderr may be closed, full or None.
    with ignoring(AttributeError, OSError, ValueError):
        sys.stderr.write(f"layerdiff: {printable(message)}\n")
        sys.stderr.flush()


def warn_once(key: str, message: str = "") -> None:
    """Warn once for each key. With no message, the key is the message."""
    if key not in _warned:
        _warned.add(key)
        notify(message or key)


class warning_of_errors(ignoring):
    """Turns an error of the agent into one warning, which begins with `what` went wrong."""

    def __init__(self, key: str, what: str) -> None:
        super().__init__(Exception)
        self._key, self._what = key, what

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if is_ours := super().__exit__(kind, error, trace):
            warn_once(self._key, f"{self._what}: {error!r}.")
        return is_ours


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    by_folded = {choice.casefold(): choice for choice in choices}
    word = word.casefold()[:200]

    def likeness(choice: str) -> float:
        matcher = difflib.SequenceMatcher(None, word, choice)
        return matcher.ratio() + matcher.quick_ratio()  # the second forgives swapped letters

    matches = difflib.get_close_matches(word, by_folded, n=10, cutoff=0.5)
    return by_folded[max(matches, key=likeness)] if matches else None
