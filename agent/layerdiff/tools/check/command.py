"""What an engine's command line says about the engine. Every answer is only a hint."""

from collections.abc import Sequence
from itertools import pairwise

_CHUNK_FLAGS = ["max-num-batched-tokens", "chunked-prefill-size", "cb-max-batch-tokens"]
_CHUNK_FLAGS += ["ubatch-size"]


class Command:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)

    def value(self, *flags: str) -> str | None:
        """Of the last `--flag VALUE` or `--flag=VALUE`, spelled with dashes or underscores."""
        found = None
        for word, following in pairwise([*self.words, ""]):
            name, equals, value = word.partition("=")
            name = "--ubatch-size" if name == "-ub" else name
            if name.startswith("--") and name[2:].replace("_", "-") in flags:
                found = value if equals else following
        return found or None

    def number(self, *flags: str) -> int | None:
        value = self.value(*flags) or ""
        return int(value) if value.isdecimal() else None

    @property
    def model(self) -> str | None:
        served = (b for a, b in pairwise(self.words) if a == "serve" and not b.startswith("-"))
        return self.value("model", "model-path", "force-model") or next(served, None)

    @property
    def chunk(self) -> int | None:
        return self.number(*_CHUNK_FLAGS)
