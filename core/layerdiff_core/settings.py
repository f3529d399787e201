"""Every environment variable, and how it is read. Names go with or without the prefix.

Values are read on each call. A bad one gives one warning and the default, and never raises.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from layerdiff_core.context_filter import ContextFilter
from layerdiff_core.notices import closest, warn_once
from layerdiff_core.rules import Rules
from layerdiff_core.steps import Steps
from layerdiff_core.typed_text import (
    SettingError,
    as_switch,
    clean,
    parse_flag,
    parse_integer,
    parse_share,
    parse_size,
)

PREFIX = "LAYERDIFF_"
TOKEN_FILE = "token"

_Value = TypeVar("_Value")


class Setting(NamedTuple):
    parse: Callable[[str], object]  # raises SettingError
    default: str = ""


def switch_or_rules(value: str) -> Rules:
    switch = as_switch(value)
    return Rules.parse(value if switch is None else "*" * switch)


def _context(value: str) -> dict[str, str | int | float | bool | None]:
    pairs = [item.partition("=") for item in re.split(r"[,\n]", clean(value)) if clean(item)]
    if any(not separator or not clean(key) for key, separator, _ in pairs):
        raise SettingError("Write key=value,key=value.")
    return {clean(key): _scalar(clean(item)) for key, _, item in pairs}


def _compiled(value: str) -> str:
    word = {True: "on", False: "off", None: value.lower()}[as_switch(value)]
    if word not in ("on", "off", "all"):
        raise SettingError("Write on, off or all.")
    return word


def _scalar(value: str) -> str | int | float | bool:
    """Typed as in code, so that `layer_id=3` equals `set_ctx(layer_id=3)`. "007" stays text."""
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
        return int(value)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", value) and str(float(value)) == value:
        return float(value)
    return value


SETTINGS = {
    "ENABLE": Setting(parse_flag, "off"),
    "RUN": Setting(str),
    "PROJECT": Setting(str, "default"),
    "TAGS": Setting(str),
    "LAUNCH_ID": Setting(str),
    "CTX": Setting(_context),
    "SERVER": Setting(str),
    "TOKEN": Setting(str),
    "PRIVACY_KEY": Setting(str),
    "DIR": Setting(str),
    "DATABASE_URL": Setting(str),
    "S3_URL": Setting(str),
    "INCLUDE": Setting(Rules.parse),
    "EXCLUDE": Setting(Rules.parse),
    "STEPS": Setting(Steps.parse),
    "FILTER": Setting(ContextFilter.parse),
    "CONSOLE": Setting(parse_flag, "off"),
    "FULL": Setting(switch_or_rules),
    "FULL_BYTES": Setting(parse_size, "1GiB"),
    "FULL_ON_NAN": Setting(parse_flag, "off"),
    "SPOOL_BYTES": Setting(parse_size, "4GiB"),
    "QUEUE_BYTES": Setting(parse_size, "256MiB"),
    "PASS_TOKENS": Setting(parse_integer, "2048"),
    "THIN": Setting(parse_integer, "1"),
    "SAMPLE": Setting(parse_share, "1"),
    "COMPILED": Setting(_compiled, "on"),
    "KERNEL": Setting(str, "auto"),
    "SHADOW": Setting(switch_or_rules),
    "SHADOW_MODE": Setting(str),
    "CHECK_OPS": Setting(switch_or_rules),
    "PERTURB": Setting(str),
    "PERTURB_MODE": Setting(str),
    "CHECK_LOG": Setting(str),
    "REPRODUCERS": Setting(str),
}
# Set by layerdiff itself for child processes.
INTERNAL_PREFIX = PREFIX + "INTERNAL_"


def given(name: str) -> str | None:
    """The variable's cleaned value, or None if it is unset or blank."""
    return clean(os.environ.get(PREFIX + name.removeprefix(PREFIX), "")) or None


def text(name: str) -> str | None:
    return given(name) or _default(name) or None


def flag(name: str) -> bool:
    return _read(name, parse_flag, "off")


def integer(name: str) -> int:
    return _read(name, parse_integer, "0")


def size(name: str) -> int:
    return _read(name, parse_size, "0")


def share(name: str) -> float:
    return _read(name, parse_share)


def compiled() -> str:
    """What is recorded inside compiled code: "on" for linear layers, "all", or "off"."""
    return _read("COMPILED", _compiled)


def rules(name: str) -> Rules | None:
    """None if unset. Outside INCLUDE and EXCLUDE, `1` means every module and `0` none."""
    is_filter = name.removeprefix(PREFIX) in ("INCLUDE", "EXCLUDE")
    return _read(name, Rules.parse if is_filter else switch_or_rules) or None


def steps(name: str = "STEPS") -> Steps:
    return _read(name, Steps.parse)


def parse_context(value: str | None) -> dict[str, str | int | float | bool | None]:
    """The pairs of `key=value,key=value`. An item of another form is left out, with a warning."""
    context = {}
    for item in re.split(r"[,\n]", clean(value or "")):
        try:
            context.update(_context(item))
        except SettingError as error:
            warn_once("CTX", f"{PREFIX}CTX: {clean(item)[:100]!r} is ignored. {error}")
    return context


def store_dir() -> Path:
    """The local store. Nothing is created here."""
    if chosen := given("DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    home = Path(os.path.expanduser("~"))
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or home / "AppData" / "Local") / "layerdiff"
    if data_home := os.environ.get("XDG_DATA_HOME"):
        return Path(data_home) / "layerdiff"
    folder = "Library/Application Support" if sys.platform == "darwin" else ".local/share"
    return home / folder / "layerdiff"


def token() -> str | None:
    """LAYERDIFF_TOKEN, or else the one that a server left in the local store."""
    value = given("TOKEN")
    if value is None:
        try:
            value = clean((store_dir() / TOKEN_FILE).read_text("utf-8", errors="replace"))
        except OSError:
            return None
    return re.sub(r"(?i)^bearer\s+", "", value) or None


def warn_unknown() -> None:
    for message in unknown_names():
        warn_once(message, message)


def unknown_names() -> list[str]:
    """A message for each variable that looks like ours and is not."""
    messages = []
    for name in sorted(os.environ):
        upper = clean(name).upper()
        if not upper.startswith(PREFIX) or name.startswith(INTERNAL_PREFIX):
            continue
        if name.startswith(PREFIX) and name.removeprefix(PREFIX) in SETTINGS:
            continue
        # Kubernetes adds such variables to every pod beside a service named layerdiff.
        if re.search(r"_SERVICE_(HOST|PORT)|_PORT_\d+_", name) or os.environ[name][:6] == "tcp://":
            continue
        guess = closest(upper.removeprefix(PREFIX), SETTINGS)
        fix = f"Closest: {PREFIX}{guess}." if guess else "docs/settings.md lists the settings."
        messages.append(f"{ascii(name)[1:-1]} is not a setting and is ignored. {fix}")
    return messages


def bad_values() -> list[str]:
    """A message for each setting whose value cannot be read."""
    messages = []
    for name, setting in SETTINGS.items():
        if value := given(name):
            try:
                setting.parse(value)
            except SettingError as error:
                messages.append(_complaint(name, value, error))
    return messages


def _default(name: str) -> str:
    setting = SETTINGS.get(name.removeprefix(PREFIX))
    return setting.default if setting else ""


def _read(name: str, parse: Callable[[str], _Value], blank: str = "") -> _Value:
    if value := given(name):
        try:
            return parse(value)
        except SettingError as error:
            message = _complaint(name, value, error)
            warn_once(message, message)
    return parse(_default(name) or blank)


def _complaint(name: str, value: str, error: SettingError) -> str:
    outcome = f"is ignored, so it stays {default}" if (default := _default(name)) else "is ignored"
    return f"{PREFIX}{name.removeprefix(PREFIX)}={value[:100]!r} {outcome}. {error}"
