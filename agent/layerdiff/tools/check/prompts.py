"""Prompts of exact lengths, cut from the built-in passages or from the user's file."""

import json
import random
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layerdiff.tools.check.api import Prompt
from layerdiff.tools.check.errors import CheckError
from layerdiff.tools.check.passages import PASSAGES

_PASSAGE = 2000  # characters; a longer text is cut up, so that measuring a prompt stays quick
_KEYS = ("prompt", "messages", "text")


class Prompts:
    def __init__(self, tokenizer: Any, seed: int, own: Sequence[Prompt] = ()) -> None:
        self.tokenizer, self.own = tokenizer, list(own)
        self._random = random.Random(seed)
        texts = [text for prompt in own if (text := _text_of(prompt)).strip()] or PASSAGES
        self._passages = [t[at : at + _PASSAGE] for t in texts for at in range(0, len(t), _PASSAGE)]
        self._labels = self._random.sample(range(10, 1000), 990)
        self._random.shuffle(self.own)

    def ids(self, prompt: Prompt) -> list[int]:
        """As the checkpoint's tokenizer and chat template give them."""
        if isinstance(prompt, str):
            return list(self.tokenizer(prompt, verbose=False)["input_ids"])
        made = self.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, tokenize=True, return_dict=True
        )
        return list(made["input_ids"])

    def new(self, tokens: int) -> str:
        """It starts with a number of its own, so that no prefix cache has seen it."""
        return self.extended(f"{self._labels.pop()}.", tokens)

    def extended(self, start: str, tokens: int) -> str:
        text, step = f"{start} ", 1
        while len(self.ids(text)) < tokens:
            text += "".join(f"{each}\n\n" for each in self._random.choices(self._passages, k=step))
            step *= 2
        return self.cut(text, tokens)

    def cut(self, text: str, tokens: int) -> str:
        """The longest start that has at most so many tokens. It may end in the middle of a word."""
        ends = range(1, len(text) + 1)
        end = bisect_left(ends, tokens + 1, key=lambda end: len(self.ids(text[:end])))
        return text[: max(end, 1)]


def read_prompts(path: Path) -> list[Prompt]:
    """One prompt a line, or JSON: strings, or objects with `prompt`, `messages` or `text`."""
    try:
        text = path.expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise CheckError(f"Cannot read --prompts {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise CheckError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    entries: list[Any] = list(lines.values())
    if path.suffix.lower() == ".json" and text.lstrip().startswith("["):
        entries = _parsed(text, str(path))
    elif path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        entries = [_parsed(line, f"Line {number} of {path}") for number, line in lines.items()]
    if not entries:
        raise CheckError(f"{path} holds no prompts. Write one on each line.")
    return [_prompt(entry, f"Prompt {number} of {path}") for number, entry in enumerate(entries, 1)]


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise CheckError(f"{place} is not JSON: {error}. Plain text goes in a .txt file.") from None


def _prompt(entry: Any, place: str) -> Prompt:
    if isinstance(entry, dict):
        entry = next((entry[key] for key in _KEYS if key in entry), None)
    if isinstance(entry, str) and entry.strip():
        return entry
    if isinstance(entry, list) and entry and all(map(_is_message, entry)):
        return entry
    raise CheckError(
        f'{place} is not a prompt. Write a string, {{"prompt": "…"}}, or '
        '{"messages": [{"role": "user", "content": "…"}]} with text as the content.'
    )


def _is_message(entry: Any) -> bool:
    keys = ("role", "content")
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in keys)


def _text_of(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(each["content"] for each in prompt)
