"""Reading the arguments that users give to a check."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from torch.nn import Module

from layerdiff_core.config.rules import Rules
from layerdiff_core.config.typed_text import clean
from layerdiff_core.notices import closest

RuleText = str | Iterable[str]
_Word = TypeVar("_Word", bound=str)


def one_of(value: str, choices: Sequence[_Word], what: str) -> _Word:
    word = clean(str(value)).lower().replace("-", "_")
    for choice in choices:
        if choice == word:
            return choice
    guess = closest(word, choices)
    hint = f' Closest: "{guess}".' if guess else ""
    raise ValueError(f"{value!r} is not a {what}.{hint} Use one of: {', '.join(choices)}.")


def parse_rules(rules: RuleText) -> Rules:
    return Rules.parse(rules if isinstance(rules, str) else ",".join(rules))


def parse_operator_rules(rules: RuleText) -> Rules:
    text = rules if isinstance(rules, str) else ",".join(map(str, rules))
    return Rules.parse(text.replace("::", ".").replace("torch.ops.", ""))


def require_match(model: Module, rules: Rules) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
    names = {path: type(module).__name__ for path, module in model.named_modules()}
    if not any(rules.matches(path, cls) for path, cls in names.items()):
        guess = closest(rules.text, [*names, *names.values(), *(p.split(".")[-1] for p in names)])
        hint = f' Closest: "{guess}".' if guess else ""
        raise ValueError(
            f"No module of {type(model).__name__} matches {rules.text!r}.{hint} "
            "Rules match the paths of named_modules() and class names."
        )
