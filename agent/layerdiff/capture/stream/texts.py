"""How token ids read, from a tokenizer file already on this machine. Nothing is downloaded."""

import sys
from pathlib import Path
from typing import Any

from layerdiff_core.events import TokenTexts
from layerdiff_core.rows import Rows

_FILE = "tokenizer.json"


class Texts:
    """Reports each id once. It loads a tokenizer of its own: the host's is not safe to share."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._tokenizer: Any = None
        self._searched = False
        self._reported = {-1}

    def new_in(self, ids: Rows) -> TokenTexts | None:
        new = sorted(set(ids.tolist()) - self._reported)
        if new and not self._searched:
            self._searched, self._tokenizer = True, _load(self._source)
        if not new or self._tokenizer is None:
            return None
        self._reported.update(new)
        size = self._tokenizer.get_vocab_size()
        return TokenTexts(texts={each: self._text(each) for each in new if 0 <= each < size})

    def _text(self, token: int) -> str:
        # Decoders drop the space before a first word, so it is read as the second of two.
        alone: str = self._tokenizer.decode([token], skip_special_tokens=False)
        twice: str = self._tokenizer.decode([token, token], skip_special_tokens=False)
        return " " + alone if twice == f"{alone} {alone}" else alone


def _load(source: str) -> Any:
    tokenizers, hub = sys.modules.get("tokenizers"), sys.modules.get("huggingface_hub")
    if not source or tokenizers is None:
        return None
    try:
        path = Path(source, _FILE)
        if not path.is_file() and hub is not None:
            path = Path(hub.try_to_load_from_cache(source, _FILE))
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception:  # `tokenizers` raises no narrower type, and texts are only a convenience
        return None
