"""Which modules and operators msprobe's `list` and `scope` choose."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from torch.nn import Module

from layerdiff.capture.model.module_info import uncompiled_path
from layerdiff_core.config.rules import Rules, is_inside
from layerdiff_core.notices import closest, warn_once

_FULL_MODULE = re.compile(r"module\.(?:(.*)\.)?[^.]+\.(?:forward|backward)(?:\.\d+)?")
_FULL_OPERATOR = re.compile(
    r"(?:functional|tensor|torch|aten|vf|distributed|npu)\.(\w+)(?:\.(\d+))?(?:\.\w+ward)?"
)


class ChosenBy(Rules):
    """Any test of a path and a class, where capture expects rules."""

    def __init__(self, test: Callable[[str, str], bool]) -> None:
        super().__init__("the debugger's choice", [], [])
        self._test = test

    def matches(self, path: str, cls: str = "") -> bool:
        return self._test(path, cls)

    def unmatched(self, modules: Sequence[tuple[str, str]]) -> list[str]:
        return []  # the debugger checks the names in its own config

    def __bool__(self) -> bool:
        return True


def matches_any(names: Iterable[str], path: str, cls: str = "") -> bool:
    return any(module_test(name)(path, cls) for name in names)


@lru_cache(maxsize=1024)
def module_test(name: str) -> Callable[[str, str], bool]:
    """A name is msprobe's full one, a layerdiff rule, or any part of `Module.<path>.<Class>`."""
    name = name.lower()
    if full := _FULL_MODULE.fullmatch(name):
        return lambda path, cls: path.lower() == (full[1] or "")
    if re.search(r"[*?{:&]", name):
        return Rules.parse(name).matches
    # "layers.1" is not a part of "layers.12".
    part = re.compile(re.escape(name) + r"(?!\d)" * name[-1].isdigit())
    return lambda path, cls: bool(part.search(f"module.{path}.{cls}".lower()))


def operator_name(spelling: str) -> str:
    return spelling.removeprefix("__").removesuffix("__")


def bare_operator(name: str) -> str:
    """Without msprobe's prefix and number: "linear" for "Functional.linear.3.forward"."""
    full = _FULL_OPERATOR.fullmatch(name.lower())
    return operator_name(full[1] if full else name.lower())


def as_rule(name: str) -> str:
    """The name in the syntax of LAYERDIFF_FULL."""
    if full := _FULL_MODULE.fullmatch(name.lower()):
        return f"path:{full[1] or '*'}"
    if _FULL_OPERATOR.fullmatch(name.lower()):
        return f"class:{bare_operator(name)}"
    if re.search(r"[*?{:&]", name):
        return name
    return f"*{name},*{name}.*" if name[-1].isdigit() else f"*{name}*"


def paths_in_scope(modules: list[tuple[str, str]], scope: tuple[str, ...]) -> set[str]:
    """A scope runs from its first module to the end of its last, in order of definition."""
    if scope and not is_operator_scope(scope):
        first, last = (_find(name, modules) for name in (scope[0], scope[-1]))
        if first is None or last is None:
            return set()
        first, last = sorted((first, last))
        inner = (i for i, (path, _) in enumerate(modules) if is_inside(path, modules[last][0]))
        modules = modules[first : max([last, *inner]) + 1]
    return {path for path, _ in modules}


def paths_in(root: Module) -> list[tuple[str, Module]]:
    """As capture spells them: without the level that torch.compile adds."""
    return [(uncompiled_path(path), module) for path, module in root.named_modules()]


def warn_of_no_match(key: str, name: str, paths: Iterable[str]) -> None:
    guess = closest(name, paths)
    message = f"PrecisionDebugger: {name!r} in {key} names no module of the model."
    warn_once(message, message + (f" Closest: {guess}." if guess else ""))


class OperatorChoice:
    """Numbers one step's operators by name, as msprobe does."""

    def __init__(self, names: tuple[str, ...], scope: tuple[str, ...]) -> None:
        self._names = names
        self._scope = scope if is_operator_scope(scope) else ()
        self._counts: Counter[str] = Counter()
        self._in_scope = not self._scope

    def chooses(self, operator: str, owner_in_scope: bool, owner_chosen: bool) -> bool:
        number = self._counts[operator]
        self._counts[operator] += 1
        in_scope = self._in_scope
        if self._scope:
            in_scope |= _names_operator(self._scope[0], operator, number)
            self._in_scope = in_scope and not _names_operator(self._scope[-1], operator, number)
        named = not self._names or any(_names_operator(n, operator, number) for n in self._names)
        return in_scope and (owner_chosen or (named and owner_in_scope))


def _names_operator(name: str, operator: str, number: int) -> bool:
    if full := _FULL_OPERATOR.fullmatch(name.lower()):
        return operator_name(full[1]) == operator and int(full[2] or number) == number
    return operator_name(name.lower()) in operator


def is_operator_scope(scope: tuple[str, ...]) -> bool:
    return bool(scope) and all(_FULL_OPERATOR.fullmatch(name.lower()) for name in scope)


def _find(name: str, modules: list[tuple[str, str]]) -> int | None:
    found = next((i for i, module in enumerate(modules) if module_test(name)(*module)), None)
    if found is None:
        warn_of_no_match("scope", name, (path for path, _ in modules))
    return found
