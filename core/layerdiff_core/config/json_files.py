"""Reads JSON as people type it, with comments, trailing commas and single quotes."""

import re
from pathlib import Path
from typing import Any

import json5

from layerdiff_core.errors import LayerdiffError

# JSON5 lacks Python's comments and its True, False and None. The first group skips over text.
_PYTHON = re.compile(
    r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//.*|/\*(?s:.*?)\*/)"""
    r"""|#.*|\b((?i:true|false|null|none))\b"""
)


class ConfigError(LayerdiffError, ValueError):
    """A configuration file, or a value in one, that cannot be read."""


def read_object(path: Path) -> dict[str, Any]:
    try:
        text = _PYTHON.sub(_as_json5, path.read_text("utf-8-sig"))
        content = json5.loads(text, object_pairs_hook=_without_conflicts)
    except OSError as error:
        raise ConfigError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except (RecursionError, ValueError) as error:
        cause = re.sub(r"^<string>:(\d+)", r"line \1:", str(error)).rstrip(".")
        raise ConfigError(f"{path}, {cause}. Correct the JSON there.") from None
    if not isinstance(content, dict):
        raise ConfigError(f'{path} is not a JSON object. Write it as {{"key": "value"}}.')
    return content


def _as_json5(piece: re.Match[str]) -> str:
    return piece[1] or (piece[2] or "").lower().replace("none", "null")


def _without_conflicts(pairs: Any) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice, with different values")
    return content
