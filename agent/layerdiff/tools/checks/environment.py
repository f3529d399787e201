"""Checks that are turned on by variables alone."""

import atexit
import re
from collections.abc import Callable, Sized
from typing import Any

from torch.nn import Module

from layerdiff.recorder import session
from layerdiff.tools.checks import options
from layerdiff.tools.checks.check import Check
from layerdiff.tools.checks.operator_check import check_ops
from layerdiff.tools.checks.perturb_check import MODES, perturb
from layerdiff.tools.checks.shadow_check import MODES as SHADOW_MODES
from layerdiff.tools.checks.shadow_check import shadow
from layerdiff_core.config import settings
from layerdiff_core.config.rules import Rules
from layerdiff_core.config.typed_text import as_switch, clean_list
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once

_Maker = Callable[..., Check]

_PERTURB_WORDS: dict[str, dict[str, Any]] = {
    **{mode: {"mode": mode} for mode in MODES},
    **{handler: {"handler": handler} for handler in ("check", "fix")},
    **{level: {"level": level} for level in ("module", "op")},
    **{stage: {"stage": stage} for stage in ("forward", "backward")},
    "preheat": {"preheat": True},
}

_started = False


def from_environment() -> None:
    """Start the checks that LAYERDIFF_SHADOW, _CHECK_OPS and _PERTURB ask for, on every model."""
    global _started
    if _started:
        return
    _started = True
    for variable, read in (("SHADOW", _shadow), ("CHECK_OPS", _check_ops), ("PERTURB", _perturb)):
        try:
            maker = read()
        except Exception as error:
            pass_on_interrupt(error)
            warn_once(variable, f"LAYERDIFF_{variable} is ignored. {error}")
        else:
            if maker is not None:
                session.on_model(_starter(variable, maker))


def _starter(variable: str, maker: _Maker) -> Callable[[Module], None]:
    results: list[Sized] = []  # not the checks, which would keep their models alive

    @atexit.register
    def warn_if_idle() -> None:
        if results and not any(results):
            warn_once(
                f"LAYERDIFF_{variable} compared nothing in this process. Check its rules and "
                "LAYERDIFF_STEPS. The run's page lists skipped calls."
            )

    def start(model: Module) -> None:
        try:
            check = maker(
                model,
                steps=settings.steps(),
                log=settings.text("CHECK_LOG"),
                reproducers=settings.text("REPRODUCERS"),
            )
            check._announces = True
            results.append(check._results)
            check.start()  # the model holds its observers, and so keeps it alive
        except Exception as error:
            pass_on_interrupt(error)
            warn_once(f"LAYERDIFF_{variable} does not check {type(model).__name__}. {error}")

    return start


def _shadow() -> _Maker | None:
    rules = settings.rules("SHADOW")
    if rules is None:
        return None
    mode = options.one_of(settings.text("SHADOW_MODE") or "observe", SHADOW_MODES, "shadow mode")
    return lambda model, **shared: shadow(model, rules.text, mode=mode, **shared)


def _check_ops() -> _Maker | None:
    rules = _rules(settings.text("CHECK_OPS") or "0", options.parse_operator_rules)
    if not rules:
        return None
    return lambda model, **shared: check_ops(model, ops=rules, **shared)


def _perturb() -> _Maker | None:
    value, words = settings.text("PERTURB") or "0", settings.text("PERTURB_MODE") or ""
    if value.lower().replace("-", "_") in MODES:
        value, words = "1", f"{words},{value}"
    rules = _rules(value, options.parse_rules)
    if not rules:
        return None
    chosen: dict[str, Any] = {}
    for word in re.findall(r"[^,; ]+", clean_list(words)):
        chosen |= _PERTURB_WORDS[options.one_of(word, list(_PERTURB_WORDS), "word of PERTURB_MODE")]
    return lambda model, **shared: perturb(model, rules, **chosen, **shared)


def _rules(value: str, parse: Callable[[str], Rules]) -> str:
    switch = as_switch(value)
    return parse(value).text if switch is None else "*" * switch
