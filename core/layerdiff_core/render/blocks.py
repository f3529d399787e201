"""The pieces that a report is told in."""

from collections.abc import Sequence
from typing import NamedTuple


class Item(NamedTuple):
    subject: str  # a name from the user's model, or ""
    text: str


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Command(NamedTuple):
    """Text to copy, which is never wrapped."""

    lines: Sequence[str]


Block = str | Item | Table | Command


class Section(NamedTuple):
    title: str
    blocks: list[Block]
