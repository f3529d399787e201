"""Every setting, and how it is read. Names go with or without the prefix.

Values are read on each call. A bad one gives one warning and the default, and never raises.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from layerdiff_core.config.context_filter import ContextFilter
from layerdiff_core.config.rules import Rules
from layerdiff_core.config.steps import Steps
from layerdiff_core.config.typed_text import (
    SettingError,
    as_switch,
    clean,
    parse_flag,
    parse_integer,
    parse_share,
    parse_size,
)
from layerdiff_core.notices import closest, warn_once

PREFIX = "LAYERDIFF_"
URL_FILE = "url"  # the address of the server that is running on the store
TOKEN_FILE = "token"
EMPTY_KEY = (
    "LAYERDIFF_PRIVACY_KEY is set but empty, as a missing secret would be, so no run is written. "
    "Give it the key, or unset it to store token ids."
)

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
# The starts of the names that no recorder can have a value of its own for.
_OF_PROCESS = (
    "ENABLE", "COMPILED", "KERNEL", "SHADOW", "CHECK_", "PERTURB", "REPRO", "DATABASE", "S3",
)  # fmt: skip
# Set by layerdiff itself for child processes.
INTERNAL_PREFIX = PREFIX + "INTERNAL_"
QUIET = "INTERNAL_QUIET"  # the run is not announced on stderr
RECORDED_VARIABLE = INTERNAL_PREFIX + "RECORDED"  # a file to make, so that `run` knows of a run


class Settings:
    """Values laid over the environment's variables. A value of None unsets its variable."""

    def __init__(self, values: Mapping[str, str | None] | None = None) -> None:
        self._values = {name.removeprefix(PREFIX): value for name, value in (values or {}).items()}

    def but(self, **values: str | None) -> "Settings":
        return Settings(self._values | values)

    def frozen(self) -> "Settings":
        """A copy that later changes to the environment do not reach."""
        return Settings({name: self.raw(name) for name in SETTINGS} | self._values)

    def raw(self, name: str) -> str | None:
        """The value as it was written, or None if it is unset."""
        name = name.removeprefix(PREFIX)
        return self._values[name] if name in self._values else os.environ.get(PREFIX + name)

    def given(self, name: str) -> str | None:
        """The cleaned value, or None if it is unset or blank."""
        return clean(self.raw(name) or "") or None

    def is_blank(self, name: str) -> bool:
        return self.raw(name) is not None and self.given(name) is None

    def text(self, name: str) -> str | None:
        return self.given(name) or _default(name) or None

    def flag(self, name: str) -> bool:
        return self._read(name, parse_flag, "off")

    def integer(self, name: str) -> int:
        return self._read(name, parse_integer, "0")

    def size(self, name: str) -> int:
        return self._read(name, parse_size, "0")

    def share(self, name: str) -> float:
        return self._read(name, parse_share)

    def compiled(self) -> str:
        """What is recorded inside compiled code: "on" for linear layers, "all", or "off"."""
        return self._read("COMPILED", _compiled)

    def rules(self, name: str) -> Rules | None:
        """None if unset. Outside INCLUDE and EXCLUDE, `1` means every module and `0` none."""
        is_filter = name.removeprefix(PREFIX) in ("INCLUDE", "EXCLUDE")
        return self._read(name, Rules.parse if is_filter else switch_or_rules) or None

    def steps(self) -> Steps:
        return self._read("STEPS", Steps.parse)

    def store_dir(self) -> Path:
        """The local store. Nothing is created here."""
        if chosen := self.given("DIR"):
            return Path(os.path.abspath(os.path.expanduser(chosen)))
        home = Path(os.path.expanduser("~"))
        if sys.platform == "win32":
            return Path(os.environ.get("LOCALAPPDATA") or home / "AppData" / "Local") / "layerdiff"
        if data_home := os.environ.get("XDG_DATA_HOME"):
            return Path(data_home) / "layerdiff"
        folder = "Library/Application Support" if sys.platform == "darwin" else ".local/share"
        return home / folder / "layerdiff"

    def token(self) -> str | None:
        """LAYERDIFF_TOKEN, or else the one that a server left in the local store."""
        value = self.given("TOKEN")
        if value is None:
            try:
                value = clean((self.store_dir() / TOKEN_FILE).read_text("utf-8", errors="replace"))
            except OSError:
                return None
        return re.sub(r"(?i)^bearer\s+", "", value) or None

    def _read(self, name: str, parse: Callable[[str], _Value], blank: str = "") -> _Value:
        if value := self.given(name):
            try:
                return parse(value)
            except SettingError as error:
                warn_once(_complaint(name, value, error))
        return parse(_default(name) or blank)


# Commands, the client and the server have no settings but the environment's.
ENVIRONMENT = Settings()
given, text, flag = ENVIRONMENT.given, ENVIRONMENT.text, ENVIRONMENT.flag
size, rules, steps = ENVIRONMENT.size, ENVIRONMENT.rules, ENVIRONMENT.steps
compiled, store_dir, token = ENVIRONMENT.compiled, ENVIRONMENT.store_dir, ENVIRONMENT.token


def child_environment(variables: Mapping[str, str | None]) -> dict[str, str]:
    """This process's environment with `variables` laid over it. None unsets a variable."""
    return {name: value for name, value in {**os.environ, **variables}.items() if value is not None}


def environment_without_settings(*kept: str) -> dict[str, str]:
    return child_environment(
        {n: None for n in os.environ if n.startswith(PREFIX) and n not in kept}
    )


def from_keywords(keywords: Mapping[str, object]) -> dict[str, str | None]:
    """Arguments such as `steps="0-3"`, as values for `Settings`. A bad one raises."""
    values: dict[str, str | None] = {}
    for keyword, value in keywords.items():
        if (name := keyword.upper()) not in SETTINGS:
            guess = closest(keyword, map(str.lower, SETTINGS))
            raise TypeError(f"{keyword!r} is not a setting." + f" Closest: {guess}." * bool(guess))
        if name.startswith(_OF_PROCESS):
            raise TypeError(f"{keyword!r} holds for a whole process. Set {PREFIX}{name} instead.")
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        if isinstance(value, (list, tuple, range)):
            value = ",".join(map(str, value))
        values[name] = None if value is None else str(value)
        try:
            if written := clean(values[name] or ""):
                SETTINGS[name].parse(written)
        except SettingError as error:
            raise SettingError(f"{keyword}={value!r} cannot be read. {error}") from None
    return values


def parse_context(value: str | None) -> dict[str, str | int | float | bool | None]:
    """The pairs of `key=value,key=value`. An item of another form is left out, with a warning."""
    context = {}
    for item in re.split(r"[,\n]", clean(value or "")):
        try:
            context.update(_context(item))
        except SettingError as error:
            warn_once("CTX", f"{PREFIX}CTX: {clean(item)[:100]!r} is ignored. {error}")
    return context


def warn_unknown() -> None:
    for message in unknown_names():
        warn_once(message)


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
    messages = [EMPTY_KEY] if ENVIRONMENT.is_blank("PRIVACY_KEY") else []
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


def _complaint(name: str, value: str, error: SettingError) -> str:
    outcome = f"is ignored, so it stays {default}" if (default := _default(name)) else "is ignored"
    return f"{PREFIX}{name.removeprefix(PREFIX)}={value[:100]!r} {outcome}. {error}"
