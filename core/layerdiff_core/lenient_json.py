"""JSON as people type it: any Unicode encoding, comments, trailing commas and other quotes."""

import json
import re
from pathlib import Path
from typing import Any

from layerdiff_core.errors import LayerdiffError

_PIECE = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\\n])*")
    |['‘“](?P<quoted>[^'’”\n]*)['’”]
    |(?P<comment>(?://|\#)[^\n]*|/\*.*?\*/)
    |(?P<word>\b(?i:true|false|null|none)\b)
    |(?P<space>[\xa0\u200b\ufeff\x00\x1a])""",
    re.VERBOSE | re.DOTALL,
)
_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\\n])*")|,(?=\s*[\]}])')


class ConfigError(LayerdiffError, ValueError):
    """A configuration file, or a value in one, that cannot be read."""


def read_object(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    text = _PIECE.sub(_as_json, re.sub(r"\r\n?", "\n", text))
    text = _TRAILING_COMMA.sub(lambda match: match[1] or " ", text)
    try:
        content = json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        line_text = text.split("\n")[error.lineno - 1].strip()[:80]
        raise ConfigError(
            f"{path}, line {error.lineno}: {error.msg}, near {line_text!r}. Correct the JSON there."
        ) from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f'{path} is not a JSON object. Write it as {{"key": "value"}}.')
    return content


def _as_json(piece: re.Match[str]) -> str:
    if piece["quoted"] is not None:
        return json.dumps(piece["quoted"])
    if piece["word"]:
        return piece["word"].lower().replace("none", "null")
    return piece["string"] or " " + "\n" * piece[0].count("\n")  # errors keep their line numbers


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) != value:
            raise ConfigError(f"{key!r} is given twice, with different values. Keep one.")
    return content
