"""Conditions on a record's context, such as `layer_id < 4 and phase == "decode"`.

The text is parsed as a Python expression and then interpreted here. It is never executed.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from layerdiff_core.config.globs import RuleError
from layerdiff_core.config.typed_text import clean

_Values = Mapping[str, Any]
_Term = Callable[[_Values], Any]

_LONGEST = 2000
_DEEPEST = 40
_HELP = 'Write a condition such as layer_id < 4 and phase == "decode".'
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}


class ContextFilter:
    def __init__(self, term: _Term) -> None:
        self._term = term

    @classmethod
    def parse(cls, text: str) -> "ContextFilter":
        """Empty text matches everything. Anything unreadable raises `RuleError`."""
        if len(text) > _LONGEST:
            raise RuleError(f"The filter is longer than {_LONGEST} characters.")
        try:
            tree = ast.parse(" ".join(clean(text).splitlines()) or "True", mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise RuleError(f"{text[:100]!r} is not a condition. {_HELP}") from None
        return cls(_term(tree.body, 0))

    def matches(self, values: _Values) -> bool:
        """A missing key is None, and a comparison that has no meaning is false."""
        return bool(self._term(values))


def _term(node: ast.expr, depth: int) -> _Term:
    if depth > _DEEPEST:
        raise RuleError(f"The filter nests deeper than {_DEEPEST} levels.")

    def terms(*nodes: ast.expr) -> list[_Term]:
        return [_term(each, depth + 1) for each in nodes]

    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return lambda _: value
        case ast.Name(id=key):
            return lambda values: values.get(key, _WORDS.get(key.lower()))
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            parts = terms(*items)
            return lambda values: [part(values) for part in parts]
        case ast.BoolOp(op=kind, values=items):
            parts, combine = terms(*items), all if isinstance(kind, ast.And) else any
            return lambda values: combine(part(values) for part in parts)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _applied(operator.not_, terms(operand))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _applied(operator.neg, terms(operand))
        case ast.BinOp(op=ast.Mod(), left=left, right=right):
            return _applied(_remainder, terms(left, right))
        case ast.Call(func=ast.Name(id="glob"), args=[text, pattern], keywords=[]):
            return _applied(fnmatchcase, terms(text, pattern))
        case ast.Compare(left=left, ops=kinds, comparators=rest):
            sides = terms(left, *rest)
            parts = [_applied(_COMPARISONS[type(k)], sides[i : i + 2]) for i, k in enumerate(kinds)]
            return lambda values: all(part(values) for part in parts)
    raise RuleError(f"A filter cannot hold this {type(node).__name__} expression. {_HELP}")


def _applied(function: Callable[..., Any], arguments: list[_Term]) -> _Term:
    def term(values: _Values) -> Any:
        try:
            return function(*(argument(values) for argument in arguments))
        except (TypeError, ArithmeticError):
            return None

    return term


def _remainder(left: Any, right: Any) -> Any:
    return None if isinstance(left, str) else left % right  # on text, % would format
