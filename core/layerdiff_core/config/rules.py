"""The one syntax that chooses modules. docs/settings.md describes it."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from layerdiff_core.config.globs import Glob, RuleError, number_range
from layerdiff_core.config.typed_text import clean, clean_list
from layerdiff_core.notices import closest

RULES_LENGTH = 20_000

_Test = Callable[[str, str], bool]  # of a path and a class, both in lower case

_TERM = re.compile(r"(?:\{[^{}]*\}|\[[^\[\]]*\]|[^,; ])+")
_LAYERS = re.compile(r"(\d{1,18})(?:(-|\.\.)(\d{0,18}))?")
_SUBSCRIPT = re.compile(r"(?<=\w)\[(\d+(?:-\d+)?)\](?![^.])")
_KINDS = {
    "layers": "layers", "layer": "layers",
    "class": "class", "cls": "class", "type": "class",
    "path": "path", "name": "path",
}  # fmt: skip


class Rules:
    """Chooses a module that any rule matches and no `!rule` does. Letter case does not matter."""

    def __init__(self, text: str, wanted: list[list[_Test]], unwanted: list[list[_Test]]) -> None:
        self.text = text
        self._wanted = wanted
        self._unwanted = unwanted
        self._cached = lru_cache(maxsize=1 << 16)(self._evaluate)

    @classmethod
    def parse(cls, text: str) -> "Rules":
        """Empty text gives rules that are false and match nothing."""
        if len(text) > RULES_LENGTH:
            raise RuleError(f"The rules are over {RULES_LENGTH} characters long. Use globs.")
        wanted: list[list[_Test]] = []
        unwanted: list[list[_Test]] = []
        for term in _terms(text):
            tests = [_parse_test(part) for part in term.removeprefix("!").split("&")]
            (unwanted if term.startswith("!") else wanted).append(tests)
        return cls(clean(text), wanted, unwanted)

    def matches(self, path: str, cls: str = "") -> bool:
        return self._cached(path, cls)

    def unmatched(self, modules: Sequence[tuple[str, str]]) -> list[str]:
        """The rules that choose none of these (path, class) pairs."""
        rules = [Rules.parse(term) for term in _terms(self.text) if not term.startswith("!")]
        return [rule.text for rule in rules if not any(rule.matches(*each) for each in modules)]

    def __bool__(self) -> bool:
        return bool(self._wanted or self._unwanted)

    def __repr__(self) -> str:
        return f"Rules({self.text!r})"

    def _evaluate(self, path: str, cls: str) -> bool:
        path, cls = path.lower(), cls.lower()

        def any_of(rules: list[list[_Test]]) -> bool:
            return any(all(test(path, cls) for test in tests) for tests in rules)

        chosen = any_of(self._wanted) if self._wanted else bool(self._unwanted)
        return chosen and not any_of(self._unwanted)


def layer_index(path: str) -> int | None:
    """The first number in a path: 14 for `model.layers.14.mlp.experts.3`."""
    return next((int(p) for p in path.split(".") if p.isdecimal() and len(p) < 19), None)


def is_inside(path: str, outer: str) -> bool:
    """Whether a module lies below another one. The root's path is empty."""
    return path != outer and (not outer or path.startswith(outer + "."))


def _terms(text: str) -> list[str]:
    text = clean_list(text).lower()
    if re.fullmatch(r"\[[^\[\]]*\]", text):  # a list copied from JSON or Python
        text = text[1:-1]
    text = re.sub(r" ?([:=&]) ?", r"\1", text).replace("! ", "!")
    text = re.sub(r"(?<=\d) ?- ?(?=\d)", "-", text)
    text = re.sub(r"(?<![^,; !&])(layers?) (?=\d)", r"\1:", text)
    # In "layers:1,3&mlp" and "!layers:1,3" the numbers are one list.
    text = re.sub(r"\blayers?[:=][\d.-]+(?: ?, ?\d[\d.-]*(?![^,; &]))*", _join_numbers, text)
    return _TERM.findall(text)


def _join_numbers(match: re.Match[str]) -> str:
    return match[0].replace(" ", "").replace(",", "+")


def _parse_test(part: str) -> _Test:
    if not part:
        raise RuleError("A rule is missing beside & or after !. Write it as layers:3-7&Linear.")
    if strange := re.search(r"[\\^$|()]", part):
        raise RuleError(
            f"The rule {part[:100]!r} contains {strange[0]!r}, and rules are globs, not regular "
            "expressions. Write *.mlp, *.{q,k}_proj or layers:3-7, with commas between rules."
        )
    word, separator, value = part.replace("=", ":").partition(":")
    if not separator:
        return _parse_bare(part)
    kind = _KINDS.get(word)
    if kind is None:
        guess = _KINDS.get(closest(word, _KINDS) or "")
        fix = f"Closest: {guess}:" if guess else "Use layers:, class: or path:"
        raise RuleError(f"The rule {part[:100]!r} starts with an unknown word. {fix}")
    if not value:
        raise RuleError(f"The rule {part!r} has nothing after {kind}:")
    return {"layers": _layer_test, "class": _class_test, "path": _path_test}[kind](value)


def _parse_bare(part: str) -> _Test:
    if part == "all":
        return _path_test("*")
    if _LAYERS.fullmatch(part):
        return _layer_test(part)
    by_path = _path_test(part)
    if "." in part and not part.startswith(("torch.nn.", "nn.")):
        return by_path
    by_class = _class_test(part)
    return lambda path, cls: by_path(path, cls) or by_class(path, cls)


def _layer_test(value: str) -> _Test:
    ranges = []
    for item in re.split("[+,]", value.strip("[]{}")):
        match = _LAYERS.fullmatch(item.strip())
        if not match:
            raise RuleError(
                f"{item[:100]!r} is not a layer range. Write layers:3, layers:3-7 or layers:20-."
            )
        ranges.append(number_range(match[1], match[3] if match[2] else match[1]))

    def test(path: str, cls: str) -> bool:
        index = layer_index(path)
        return index is not None and any(index in each for each in ranges)

    return test


def _class_test(value: str) -> _Test:
    glob = Glob(value.rpartition(".")[2])  # a class is recorded without its package
    return lambda path, cls: bool(cls) and glob.matches(cls)


def _path_test(value: str) -> _Test:
    value = re.sub(r"^\**\.(?=.)", "", value)  # any leading part of a path is optional anyway
    # "layers[14]" is Python's spelling of "layers.14", and also a glob with a set.
    globs = [Glob(form) for form in {value, _SUBSCRIPT.sub(r".\1", value)}]
    return lambda path, cls: any(glob.matches_tail(path) for glob in globs)
