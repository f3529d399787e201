"""msprobe's config.json and the debugger's arguments, as one checked `Config`."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from layerdiff_core.errors import LayerdiffError
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.lenient_json import ConfigError, read_object
from layerdiff_core.notices import closest, warn_once
from layerdiff_core.steps import Steps
from layerdiff_core.typed_text import clean, clean_list, parse_flag, parse_integer

TASKS = ("statistics", "tensor", "overflow_check", "grad_probe", "free_benchmark")
LEVELS = ("L0", "L1", "mix", "debug")
DATA_MODES = ("all", "forward", "backward", "input", "output")
PERTURBATIONS = (
    "improve_precision",
    "add_noise",
    "bit_noise",
    "change_value",
    "no_change",
    "to_cpu",
)
EVERY = Steps.parse("")

_REPLACED_TASKS = {"run_ut": "layerdiff.check_ops", "acc_check": "layerdiff.check_ops"}


@dataclass(frozen=True)
class Config:
    """The fields have msprobe's names, and those of a task's section are laid among the rest."""

    task: str = "statistics"
    dump_path: Path | None = None
    level: str = "L0"
    rank: Steps = EVERY
    step: Steps = EVERY
    enable_dataloader: bool = False
    dump_enable: bool = True
    list: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    data_mode: tuple[str, ...] = ()
    tensor_list: tuple[str, ...] = ()
    param_list: tuple[str, ...] = ()
    bounds: tuple[float, ...] = (-1.0, 0.0, 1.0)
    pert_mode: str = "improve_precision"
    handler_type: str = "check"
    fuzz_stage: str = "forward"
    if_preheat: bool = False
    preheat_step: int = 15

    def records(self, mode: str) -> bool:
        """Whether `data_mode` asks for "forward", "backward", "input" or "output"."""
        pair = {"forward", "backward"} if mode.endswith("ward") else {"input", "output"}
        return "all" in self.data_mode or mode in self.data_mode or not pair & {*self.data_mode}


def load_config(path: str | os.PathLike[str] | None, **arguments: object) -> Config:
    """Arguments that are not None win over the file."""
    source = "PrecisionDebugger" if path is None else clean(os.fspath(path))
    content = {} if path is None else read_object(Path(source).expanduser())
    common = _known(content, [*_COMMON, *_SECTIONS, *_NO_EFFECT, *_REPLACED_TASKS], source)
    given = {key: value for key, value in arguments.items() if value is not None}
    values = _parse({key: common[key] for key in common if key not in given}, _COMMON, source)
    values |= _parse(given, _COMMON, "PrecisionDebugger")

    task = values.get("task", Config.task)
    section = common.get(task) or {}
    if not isinstance(section, dict):
        raise ConfigError(f'{source}: {task} must be an object, such as {{"list": []}}.')
    place = f"{source}, in {task}"
    section = _known(section, [*_SECTIONS[task], *_NO_EFFECT_IN_SECTIONS], place)
    values |= _parse(section, _SECTIONS[task], place)
    if task == "free_benchmark" and clean(str(section.get("fuzz_device"))).lower() == "cpu":
        values.setdefault("pert_mode", "to_cpu")
    return Config(**values)


def _known(given: Mapping[str, Any], names: list[str], source: str) -> dict[str, Any]:
    """By the keys' proper spelling. An unknown key gets a warning."""
    by_letters = {_letters(name): name for name in names}
    known: dict[str, Any] = {}
    for key, value in given.items():
        if name := by_letters.get(_letters(key)):
            if known.setdefault(name, value) != value:
                raise ConfigError(f"{source}: {name} is given twice, with different values.")
        elif not key.startswith(("_", "$", "//", "#")):  # JSON's stand-ins for comments
            homes = [task for task, keys in _SECTIONS.items() if _spelled(key, keys)]
            if _spelled(key, _COMMON):
                fix = "It belongs at the top level."
            elif homes:
                fix = f"It belongs under {' or '.join(homes)}."
            else:
                guess = closest(key, names)
                fix = f"Closest: {guess}." if guess else "docs/debugger.md lists the keys."
            message = f"{source}: the key {key[:100]!r} is unknown here and is ignored. {fix}"
            warn_once(message, message)
    return known


def _parse(
    given: Mapping[str, Any], parsers: Mapping[str, Callable[[Any], Any]], source: str
) -> dict[str, Any]:
    values = {}
    for key, value in given.items():
        if key in parsers and value is not None and clean(str(value)):
            try:
                values[key] = parsers[key](value)
            except LayerdiffError as error:
                raise ConfigError(f"{source}: {key} is {repr(value)[:100]}. {error}") from None
    return values


def _letters(word: str) -> str:
    return re.sub(r"[\s_-]", "", clean(word).lower())


def _spelled(word: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if _letters(name) == _letters(word)), None)


def _one_of(names: tuple[str, ...], value: Any) -> str:
    if name := _spelled(str(value), names):
        return name
    guess = closest(str(value), names)
    raise ConfigError(f"Closest: {guess}. " * bool(guess) + f"Write one of {', '.join(names)}.")


def _task(value: Any) -> str:
    if replaced := _spelled(str(value), _REPLACED_TASKS):
        raise ConfigError(f"{_REPLACED_TASKS[replaced]} does that job here, in one run.")
    return _one_of(TASKS, value)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple, set, frozenset, range)) else [value]


def _whole(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _steps(value: Any) -> Steps:
    if isinstance(value, range) and value:
        return Steps((value,))
    return Steps.parse(",".join(_whole(item) for item in _items(value)))


def _names(value: Any) -> tuple[str, ...]:
    if not all(isinstance(item, (str, int)) for item in _items(value)):
        raise ConfigError('Write a list of names, such as ["mlp", "self_attn"].')
    text = clean_list(",".join(map(str, _items(value))))
    names = (name.strip() for name in re.findall(r"(?:\{[^{}]*\}|[^,;])+", text))
    return tuple(name for name in names if name)


def _scope(value: Any) -> tuple[str, ...]:
    if len(names := _names(value)) > 2:
        raise ConfigError("Write the first and the last name of the range, and no others.")
    return names


def _data_modes(value: Any) -> tuple[str, ...]:
    return tuple(_one_of(DATA_MODES, name) for name in _names(value))


def _bounds(value: Any) -> tuple[float, ...]:
    try:
        bounds = {float(name) for name in _names(list(map(str, _items(value))))}
    except ValueError as error:
        pass_on_interrupt(error)
        bounds = {math.nan}
    if not all(map(math.isfinite, bounds)):
        raise ConfigError("Write finite numbers, such as [-1, 0, 1].")
    return tuple(sorted(bounds)) or Config.bounds


def _folder(value: Any) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise ConfigError('Write a path, such as "dumps/baseline".')
    return Path(clean(os.fspath(value))).expanduser()


def _flag(value: Any) -> bool:
    return parse_flag(str(value))


def _count(value: Any) -> int:
    return parse_integer(_whole(value))


_COMMON: dict[str, Callable[[Any], Any]] = {
    "task": _task,
    "dump_path": _folder,
    "level": partial(_one_of, LEVELS),
    "rank": _steps,
    "step": _steps,
    "enable_dataloader": _flag,
    "dump_enable": _flag,
}
_CHOICE: dict[str, Callable[[Any], Any]] = {"list": _names, "scope": _scope}
_SECTIONS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "statistics": {**_CHOICE, "data_mode": _data_modes, "tensor_list": _names},
    "tensor": {**_CHOICE, "data_mode": _data_modes},
    "overflow_check": {**_CHOICE, "data_mode": _data_modes},
    "grad_probe": {"param_list": _names, "bounds": _bounds},
    "free_benchmark": {
        **_CHOICE,
        "pert_mode": partial(_one_of, PERTURBATIONS),
        "handler_type": partial(_one_of, ("check", "fix")),
        "fuzz_stage": partial(_one_of, ("forward", "backward")),
        "if_preheat": _flag,
        "preheat_step": _count,
    },
}
# msprobe's keys for what layerdiff always does, such as hashing and not waiting for the device.
_NO_EFFECT = ("async_dump", "extra_info", "precision", "risk_level")
_NO_EFFECT_IN_SECTIONS = (
    "summary_mode", "file_format", "check_mode", "overflow_nums", "grad_level", "fuzz_device",
    "fuzz_level", "max_sample",
)  # fmt: skip
