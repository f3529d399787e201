"""msprobe's config.json and the debugger's arguments, as one checked `Config`."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FiniteFloat,
    NonNegativeInt,
    PlainValidator,
    ValidationError,
)

from layerdiff_core.config.json_files import ConfigError, read_object
from layerdiff_core.config.steps import Steps
from layerdiff_core.config.typed_text import clean, clean_list
from layerdiff_core.notices import closest, warn_once

TASKS = ("statistics", "tensor", "overflow_check", "grad_probe", "free_benchmark")
LEVELS = ("L0", "L1", "mix", "debug")
DATA_MODES = ("all", "forward", "backward", "input", "output")
PERTURBATIONS = (
    "improve_precision", "add_noise", "bit_noise", "change_value", "no_change", "to_cpu",
)  # fmt: skip

_REPLACED_TASKS = {"run_ut": "layerdiff.check_ops", "acc_check": "layerdiff.check_ops"}

_COMMON = ("task", "dump_path", "level", "rank", "step", "enable_dataloader", "dump_enable")
_SECTIONS = {
    "statistics": ("list", "scope", "data_mode", "tensor_list"),
    "tensor": ("list", "scope", "data_mode"),
    "overflow_check": ("list", "scope", "data_mode"),
    "grad_probe": ("param_list", "bounds"),
    "free_benchmark": (
        "list", "scope", "pert_mode", "handler_type", "fuzz_stage", "if_preheat", "preheat_step",
    ),
}  # fmt: skip
# msprobe's keys for what layerdiff always does, such as hashing and not waiting for the device.
_NO_EFFECT = ("async_dump", "extra_info", "precision", "risk_level")
_NO_EFFECT_IN_SECTIONS = (
    "summary_mode", "file_format", "check_mode", "overflow_nums", "grad_level", "fuzz_device",
    "fuzz_level", "max_sample",
)  # fmt: skip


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
    if not all(isinstance(item, (str, int, float)) for item in _items(value)):
        raise ConfigError('Write a plain list, such as ["mlp", "self_attn"].')
    text = clean_list(",".join(map(str, _items(value))))
    names = (name.strip() for name in re.findall(r"(?:\{[^{}]*\}|[^,;])+", text))
    return tuple(name for name in names if name)


def _at_most_two(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) > 2:
        raise ConfigError("Write the first and the last name of the range, and no others.")
    return names


def _word(*names: str) -> BeforeValidator:
    return BeforeValidator(partial(_one_of, names))


_Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
_Steps = Annotated[Steps, PlainValidator(_steps)]


class Config(BaseModel):
    """The fields have msprobe's names, and those of a task's section are laid among the rest."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    task: Annotated[str, BeforeValidator(_task)] = "statistics"
    dump_path: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    level: Annotated[str, _word(*LEVELS)] = "L0"
    rank: _Steps = Steps.parse("")
    step: _Steps = Steps.parse("")
    enable_dataloader: bool = False
    dump_enable: bool = True
    list: _Names = ()
    scope: Annotated[_Names, AfterValidator(_at_most_two)] = ()
    data_mode: Annotated[
        tuple[Annotated[str, _word(*DATA_MODES)], ...], BeforeValidator(_names)
    ] = ()
    tensor_list: _Names = ()
    param_list: _Names = ()
    bounds: Annotated[
        tuple[FiniteFloat, ...],
        BeforeValidator(_names),
        AfterValidator(lambda bounds: tuple(sorted(set(bounds)))),
    ] = (-1.0, 0.0, 1.0)
    pert_mode: Annotated[str, _word(*PERTURBATIONS)] = "improve_precision"
    handler_type: Annotated[str, _word("check", "fix")] = "check"
    fuzz_stage: Annotated[str, _word("forward", "backward")] = "forward"
    if_preheat: bool = False
    preheat_step: NonNegativeInt = 15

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
    from_file = {key: common[key] for key in _COMMON if key in common and key not in given}
    _checked(from_file, source)
    values = from_file | given
    task = _checked(values, "PrecisionDebugger").task
    section = common.get(task) or {}
    if not isinstance(section, dict):
        raise ConfigError(f'{source}: {task} must be an object, such as {{"list": []}}.')
    place = f"{source}, in {task}"
    section = _known(section, [*_SECTIONS[task], *_NO_EFFECT_IN_SECTIONS], place)
    if task == "free_benchmark" and clean(str(section.get("fuzz_device"))).lower() == "cpu":
        section["pert_mode"] = section.get("pert_mode") or "to_cpu"
    return _checked(values | section, place)


def _checked(given: Mapping[str, Any], source: str) -> Config:
    """A blank value means the default."""
    values = {key: clean(each) if isinstance(each, str) else each for key, each in given.items()}
    try:
        values = {key: each for key, each in values.items() if each not in (None, "", [])}
        return Config.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key, cause = str(fault["loc"][0]), fault.get("ctx", {}).get("error", f"{fault['msg']}.")
        raise ConfigError(f"{source}: {key} is {repr(given[key])[:100]}. {cause}") from None


def _known(given: Mapping[str, Any], names: list[str], source: str) -> dict[str, Any]:
    """By the keys' proper spelling. An unknown key gets a warning."""
    by_letters = {_letters(name): name for name in names}
    known: dict[str, Any] = {}
    for key, value in given.items():
        if name := by_letters.get(_letters(key)):
            if known.setdefault(name, value) != value:
                raise ConfigError(f"{source}: {name} is given twice, with different values.")
        elif not key.startswith(("_", "$", "//", "#")):  # such keys serve as comments
            homes = [task for task, keys in _SECTIONS.items() if _spelled(key, keys)]
            if _spelled(key, _COMMON):
                fix = "It belongs at the top level."
            elif homes:
                fix = f"It belongs under {' or '.join(homes)}."
            else:
                guess = closest(key, names)
                fix = f"Closest: {guess}." if guess else "docs/debugger.md lists the keys."
            warn_once(f"{source}: the key {key[:100]!r} is unknown here and is ignored. {fix}")
    return known
