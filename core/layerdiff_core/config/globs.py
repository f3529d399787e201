"""Globs on dotted paths, matched in time linear in the pattern.

The state of a match is one integer whose bit i says "the pattern so far can end before
character i", so nothing is ever tried twice.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial

from layerdiff_core.config.typed_text import SettingError

_Step = Callable[[str, int], int]

_RANGE = r"(?<![^.])(?P<low>\d{1,18})-(?P<high>\d{0,18})(?![^.])"
_TOKEN = re.compile(
    rf"(?P<star>\*+)|{_RANGE}|\[(?P<set>[^\[\]{{}}]+)\]|\{{(?P<choices>[^{{}}]*)\}}|(?P<one>.)",
    re.DOTALL,
)
_NUMBER = re.compile(r"(?<![^.])\d{1,18}(?![^.])")


class RuleError(SettingError):
    """A rule that cannot be read."""


class Glob:
    def __init__(self, pattern: str) -> None:
        self._steps = _compile(pattern)

    def matches(self, text: str) -> bool:
        return bool(_advance(self._steps, text, 1) >> len(text))

    def matches_tail(self, path: str) -> bool:
        """Whether it matches the whole path, or its end from just after a dot."""
        starts = 1 | _literal(".", path, -1)
        return bool(_advance(self._steps, path, starts) >> len(path))


def number_range(low: str, high: str) -> range:
    """Both ends count. An empty end is open."""
    first, last = int(low or 0), int(high) if high else 1 << 62
    if last < first:
        raise RuleError(f"The range {low}-{high} runs backwards. Write {high}-{low}.")
    return range(first, last + 1)


def _compile(pattern: str) -> list[_Step]:
    steps: list[_Step] = []
    for token in _TOKEN.finditer(pattern):
        if token["star"]:
            steps.append(_anything)
        elif token["low"]:
            steps.append(partial(_number, number_range(token["low"], token["high"])))
        elif token["set"]:
            steps.append(partial(_character, _character_set(token["set"])))
        elif token["choices"] is not None:
            choices = [_compile(choice.strip()) for choice in token["choices"].split(",")]
            steps.append(partial(_either, choices))
        elif token["one"] in "[]{}":
            raise RuleError(
                f"The {token['one']} in {pattern[:100]!r} is unmatched, empty or nested. "
                "Write a set as [0-3] and a choice as {q,k,v}."
            )
        elif token["one"] == "?":
            steps.append(partial(_character, lambda _: True))
        else:
            steps.append(partial(_literal, token["one"]))
    return steps


def _advance(steps: Iterable[_Step], text: str, state: int) -> int:
    for step in steps:
        if not state:
            break
        state = step(text, state)
    return state


def _anything(text: str, state: int) -> int:
    return (2 << len(text)) - (state & -state)


def _literal(character: str, text: str, state: int) -> int:
    places, index = 0, text.find(character)
    while index >= 0:
        places |= 1 << index
        index = text.find(character, index + 1)
    return (state & places) << 1


def _character(accepts: Callable[[str], bool], text: str, state: int) -> int:
    return sum(2 << i for i, each in enumerate(text) if state >> i & 1 and accepts(each))


def _number(allowed: range, text: str, state: int) -> int:
    found = _NUMBER.finditer(text)
    return sum(1 << m.end() for m in found if state >> m.start() & 1 and int(m[0]) in allowed)


def _either(choices: list[list[_Step]], text: str, state: int) -> int:
    ends = 0
    for choice in choices:
        ends |= _advance(choice, text, state)
    return ends


def _character_set(body: str) -> Callable[[str], bool]:
    negated = body.startswith("!")
    spans = [(low, high or low) for low, high in re.findall(r"(.)(?:-(.))?", body[negated:])]
    return lambda each: any(low <= each <= high for low, high in spans) != negated
