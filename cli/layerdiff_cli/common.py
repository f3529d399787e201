"""The flags and the output that verbs share."""

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, timezone
from typing import TypeVar

from pydantic import BaseModel

from layerdiff_client.client import Client
from layerdiff_core.config.typed_text import SettingError, clean, is_age, parse_age, printable
from layerdiff_core.render.terminal import table, wrapped

_Value = TypeVar("_Value")


def add_project(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--project", metavar="NAME", help="default: LAYERDIFF_PROJECT")


def add_json(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")


def add_window(parser: argparse.ArgumentParser, what: str = "the passes") -> None:
    for flag, when in (("--since", "from this time on"), ("--until", "before this time")):
        parser.add_argument(
            flag,
            type=argument(_moment),
            metavar="TIME",
            help=f"only {what} {when}: an ISO date or time, or an age such as 90min, 12h or 7d",
        )


def _moment(text: str) -> datetime:
    text = clean(text)
    age = parse_age(text) if is_age(text) else None
    try:
        if age is not None:
            return datetime.now(timezone.utc) - timedelta(seconds=age)
        # Python 3.10 does not read a Z.
        return datetime.fromisoformat(re.sub("[Zz]$", "+00:00", text)).astimezone()
    except (ValueError, OverflowError):
        raise SettingError("Write 2025-03-01, 2025-03-01T14:00Z, or an age such as 7d.") from None


def open_client(args: argparse.Namespace) -> Client:
    return Client(project=getattr(args, "project", None))


def argument(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """An argparse type that keeps our error's message."""

    def checked(text: str) -> _Value:
        try:
            return parse(text)
        except SettingError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return checked


def above_zero(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Like `argument`, for a count, size or share that cannot be 0."""

    def checked(text: str) -> _Value:
        if value := parse(text):
            return value
        raise SettingError("Write a value above 0.")

    return argument(checked)


def write(text: str, *, utf8: bool = False) -> None:
    """To standard output. A reader that leaves early, such as `head`, is no error."""
    try:
        if utf8 and hasattr(sys.stdout, "buffer"):  # a file format, whatever the locale
            sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        else:
            sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def emit(line: str = "") -> None:
    """One line, which may hold names from users."""
    write(printable(line) + "\n")


def emit_paragraph(text: str, indent: int = 0) -> None:
    write("\n".join(wrapped(text, terminal_width(), " " * indent, " " * indent)) + "\n")


def emit_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    write("\n".join(table(header, rows)) + "\n")


def emit_json(value: object) -> None:
    write(to_json(value))


def to_json(value: object) -> str:
    """Strict JSON in ASCII, which no locale or terminal can misread."""

    def plain(model: BaseModel) -> object:
        return json.loads(model.model_dump_json())

    return json.dumps(value, default=plain, indent=2, allow_nan=False) + "\n"


def terminal_width() -> int:
    return max(40, min(shutil.get_terminal_size((100, 24)).columns, 120))


def wants_color() -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not plain
