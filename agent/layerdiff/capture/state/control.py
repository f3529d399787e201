"""What to record. The server's control wins over overrides, and those win over settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from layerdiff.capture.state.run_state import RunState, current_run
from layerdiff_core.config.context_filter import ContextFilter
from layerdiff_core.config.rules import Rules
from layerdiff_core.config.settings import parse_context, switch_or_rules
from layerdiff_core.config.steps import Steps
from layerdiff_core.config.typed_text import SettingError, parse_share
from layerdiff_core.notices import warn_once
from layerdiff_core.records import ContextValue

_Value = TypeVar("_Value")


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


def current(run: RunState | None = None) -> Choice:
    run = run or current_run()
    choice = run.choice
    if choice is None:
        choice = run.choice = _read(run)
    return choice


def records(step: int) -> bool:
    run = current_run()
    return run.recording() and step in current(run).steps and (run.gate is None or run.gate())


def is_chosen(path: str, cls: str, include: Rules | None, exclude: Rules | None) -> bool:
    wanted = include is None or include.matches(path, cls)
    return wanted and not (exclude is not None and exclude.matches(path, cls))


def override(**values: str | bool | None) -> None:
    """Set include, exclude, steps, full, filter or full_on_nan. None follows the setting."""
    run = current_run()
    run.overrides.update(values)
    run.choice = None


def apply_remote(control: Any, run: RunState | None = None) -> None:
    """Take the server's control for this run, from the next pass on."""
    run, values = run or current_run(), dict(control)
    run.muted = values.pop("enabled", None) is False
    if values != run.remote:
        run.remote, run.choice = values, None


def _read(run: RunState) -> Choice:
    settings, layers = run.settings, (run.overrides, run.remote)
    chosen = {key: value for layer in layers for key, value in layer.items() if value is not None}
    condition = _parsed({"filter": settings.given("FILTER")}, "filter", _filter, None)
    return Choice(
        include=_parsed(chosen, "include", Rules.parse, settings.rules("INCLUDE")) or None,
        exclude=_parsed(chosen, "exclude", Rules.parse, settings.rules("EXCLUDE")) or None,
        full=_parsed(chosen, "full", switch_or_rules, settings.rules("FULL")) or None,
        steps=_parsed(chosen, "steps", Steps.parse, settings.steps()),
        filter=_parsed(chosen, "filter", _filter, condition),
        full_on_nan=bool(chosen.get("full_on_nan", settings.flag("FULL_ON_NAN"))),
        sample=_parsed(chosen, "sample", parse_share, settings.share("SAMPLE")),
        pass_tokens=settings.integer("PASS_TOKENS"),
        one_in=max(settings.integer("THIN"), 1),
        context=parse_context(settings.given("CTX")),
    )


def _parsed(
    chosen: Mapping[str, Any], key: str, parse: Callable[[str], _Value], otherwise: _Value
) -> _Value:
    if chosen.get(key) is None:
        return otherwise
    try:
        return parse(chosen[key])
    except SettingError as error:
        warn_once(f"LAYERDIFF_{key.upper()}={chosen[key][:100]!r} is ignored. {error}")
        return otherwise


def _filter(text: str) -> ContextFilter | None:
    return ContextFilter.parse(text) if text.strip() else None
