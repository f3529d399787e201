"""What to record: the variables, under the program's overrides, under the server's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from layerdiff.capture.state.switches import switches
from layerdiff_core import settings
from layerdiff_core.context_filter import ContextFilter
from layerdiff_core.notices import warn_once
from layerdiff_core.records import ContextValue
from layerdiff_core.rules import Rules
from layerdiff_core.steps import Steps
from layerdiff_core.typed_text import SettingError, parse_share

_Value = TypeVar("_Value")

_overrides: dict[str, Any] = {}
_remote: dict[str, Any] = {}
_choice: "Choice | None" = None


@dataclass(frozen=True, eq=False)
class Choice:
    include: Rules | None
    exclude: Rules | None
    full: Rules | None
    steps: Steps
    filter: ContextFilter | None
    full_on_nan: bool
    sample: float
    pass_tokens: int
    one_in: int
    context: dict[str, ContextValue]

    def same_modules(self, other: "Choice") -> bool:
        return (self.include, self.exclude) == (other.include, other.exclude)


def current() -> Choice:
    global _choice
    choice = _choice
    if choice is None:
        choice = _choice = _read()
    return choice


def records(step: int) -> bool:
    return switches.recording() and step in current().steps and switches.gate_is_open()


def reread() -> None:
    global _choice
    _choice = None


def override(**values: str | bool | None) -> None:
    """Set include, exclude, steps, full, filter or full_on_nan. None follows the variable."""
    _overrides.update(values)
    reread()


def apply_remote(control: Any) -> None:
    """Take the server's control for this run, from the next pass on."""
    global _remote
    values = dict(control)
    switches.mute(values.pop("enabled", None) is False)
    if values != _remote:
        _remote = values
        reread()


def _read() -> Choice:
    chosen = {k: v for given in (_overrides, _remote) for k, v in given.items() if v is not None}
    condition = _parsed({"filter": settings.given("FILTER")}, "filter", _filter, None)
    return Choice(
        include=_parsed(chosen, "include", Rules.parse, settings.rules("INCLUDE")) or None,
        exclude=_parsed(chosen, "exclude", Rules.parse, settings.rules("EXCLUDE")) or None,
        full=_parsed(chosen, "full", settings.switch_or_rules, settings.rules("FULL")) or None,
        steps=_parsed(chosen, "steps", Steps.parse, settings.steps()),
        filter=_parsed(chosen, "filter", _filter, condition),
        full_on_nan=bool(chosen.get("full_on_nan", settings.flag("FULL_ON_NAN"))),
        sample=_parsed(chosen, "sample", parse_share, settings.share("SAMPLE")),
        pass_tokens=settings.integer("PASS_TOKENS"),
        one_in=max(settings.integer("THIN"), 1),
        context=settings.parse_context(settings.given("CTX")),
    )


def _parsed(
    chosen: Mapping[str, Any], key: str, parse: Callable[[str], _Value], otherwise: _Value
) -> _Value:
    if chosen.get(key) is None:
        return otherwise
    try:
        return parse(chosen[key])
    except SettingError as error:
        message = f"LAYERDIFF_{key.upper()}={chosen[key][:100]!r} is ignored. {error}"
        warn_once(message, message)
        return otherwise


def _filter(text: str) -> ContextFilter | None:
    return ContextFilter.parse(text) if text.strip() else None
