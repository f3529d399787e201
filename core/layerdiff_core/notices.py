"""Lines on stderr. `warnings` raises in a host run with -W error, and `logging` is the host's."""

import difflib
import sys
from collections.abc import Iterable

from layerdiff_core.interrupts import ignoring
from layerdiff_core.typed_text import printable

_warned: set[str] = set()


def notify(message: str) -> None:
    # A daemon's stderr may be closed, full or None.
    with ignoring(AttributeError, OSError, ValueError):
        sys.stderr.write(f"layerdiff: {printable(message)}\n")
        sys.stderr.flush()


def warn_once(key: str, message: str) -> None:
    if key not in _warned:
        _warned.add(key)
        notify(message)


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    by_folded = {choice.casefold(): choice for choice in choices}
    word = word.casefold()[:200]

    def likeness(choice: str) -> float:
        matcher = difflib.SequenceMatcher(None, word, choice)
        return matcher.ratio() + matcher.quick_ratio()  # the second forgives swapped letters

    matches = difflib.get_close_matches(word, by_folded, n=10, cutoff=0.5)
    return by_folded[max(matches, key=likeness)] if matches else None
