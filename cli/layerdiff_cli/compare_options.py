"""The flags for limits, classes, the module map and gates, which `compare` and `project` share."""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import TypeVar, cast, get_args

from pydantic import ValidationError

from layerdiff_cli import common
from layerdiff_core.config.json_files import read_object
from layerdiff_core.config.rules import Rules
from layerdiff_core.config.typed_text import SettingError, clean
from layerdiff_core.models.gates import Gates, flag_of
from layerdiff_core.models.report import CompareOptions, OperatorClass

_Value = TypeVar("_Value")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--limit",
        action="append",
        default=[],
        type=common.argument(_limit),
        metavar="RULE=ERROR",
        help="the row error that those modules may reach, such as '*.mlp=0.05' or '*.mlp=5%%'",
    )
    parser.add_argument(
        "--class",
        action="append",
        default=[],
        type=common.argument(_operator_class),
        dest="classes",
        metavar="RULE=CLASS",
        help="grade those modules as operator class A, B, C or D",
    )
    parser.add_argument(
        "--map",
        type=Path,
        metavar="FILE",
        help="a JSON object from the candidate's module paths to the baseline's",
    )
    _add_gates(parser)


def _add_gates(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("gates on the output")
    for name, field in Gates.model_fields.items():
        parse = common.argument(partial(_gate, name))
        group.add_argument(flag_of(name), type=parse, metavar="X", help=field.description)


def are_given(args: argparse.Namespace) -> bool:
    return bool(args.limit or args.classes or args.map or _gates(args).limits())


def laid_over(options: CompareOptions, args: argparse.Namespace) -> CompareOptions:
    return CompareOptions(
        limits=_ending_with(options.limits, dict(args.limit)),
        classes=_ending_with(options.classes, dict(args.classes)),
        module_map={**options.module_map, **(read_map(args.map) if args.map else {})},
        gates=_gates(args).over(options.gates),
    )


def _ending_with(stored: dict[str, _Value], given: dict[str, _Value]) -> dict[str, _Value]:
    """The last rule that matches wins, so a rule that is given again moves to the end."""
    return {rule: value for rule, value in stored.items() if rule not in given} | given


def read_map(path: Path) -> dict[str, str | list[str]]:
    entries: dict[str, str | list[str]] = {}
    for key, value in read_object(path).items():
        parts = value if isinstance(value, list) else [value]
        if not parts or not all(isinstance(part, str) for part in parts):
            raise SettingError(
                f"{path}: {key[:100]!r} must map to a module path or a list of them, as in "
                '{"*.qkv_proj": ["*.q_proj", "*.k_proj", "*.v_proj"]}.'
            )
        entries[clean(key)] = [*map(clean, parts)] if isinstance(value, list) else clean(value)
    return entries


def _rule_and_value(text: str, example: str) -> tuple[str, str]:
    rule, _, value = clean(text).rpartition("=")
    if not Rules.parse(rule):
        raise SettingError(f"Write a rule, = and a value, such as {example}.")
    return clean(rule), clean(value)


def _limit(text: str) -> tuple[str, float]:
    rule, value = _rule_and_value(text, "*.mlp=0.05")
    number = _number(value)
    if not 0 <= number < math.inf:
        raise SettingError("Write the limit as a relative error, such as 0.05 or 5%.")
    return rule, number


def _operator_class(text: str) -> tuple[str, OperatorClass]:
    rule, value = _rule_and_value(text, "*.router=A")
    if value.upper() not in get_args(OperatorClass):
        raise SettingError("The class is A, B, C or D.")
    return rule, cast(OperatorClass, value.upper())


def _gates(args: argparse.Namespace) -> Gates:
    return Gates(**{name: getattr(args, name) for name in Gates.model_fields})


def _gate(name: str, text: str) -> float:
    try:
        return Gates(**{name: _number(clean(text))}).limits()[name]
    except ValidationError as error:
        raise SettingError(f"{error.errors()[0]['msg']}, such as 0.01, 99% or 1.05.") from None


def _number(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return math.nan
