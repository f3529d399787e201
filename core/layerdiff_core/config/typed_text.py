"""Values as people type them into shells, env files and YAML."""

import re

from layerdiff_core.errors import LayerdiffError

_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?(?:e\d{1,2})?)(?:([kmgt])i?)?b?")
_AGE = re.compile(
    r"([0-9]{1,5}(?:\.[0-9]+)?) *(seconds?|secs?|s|minutes?|mins?|m|hours?|h|days?|d|weeks?|w)",
    re.IGNORECASE | re.ASCII,
)
_MOST_MONTHS = 60  # a larger count, as in 90m, is not meant as months
_SHARE = re.compile(r"((?:\d{1,9}[.,]?\d{0,18}|\.\d{1,18})(?:e-\d{1,2})?)\s*(%?)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class SettingError(LayerdiffError, ValueError):
    """Text that cannot be read as the kind of value asked for."""


def clean(text: str) -> str:
    """Without a byte order mark, outer white space or enclosing quotes."""
    text = text.translate(_INVISIBLE).strip()
    for _ in range(2):
        if len(text) >= 2 and _QUOTES.get(text[0]) == text[-1] and text[-1] not in text[1:-1]:
            text = text[1:-1].strip()
    return text


def clean_list(text: str) -> str:
    """A list with its quotes dropped, single spaces and plain hyphens."""
    text = re.sub("[\"'“”‘’]", " ", clean(text))
    return " ".join(re.sub("[‐‑–—−]", "-", text).split())


def printable(text: str) -> str:
    """With escapes in place of whatever could move a cursor, reorder text or break a line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def as_switch(text: str) -> bool | None:
    """True or False for a word that means on or off, and None for any other."""
    word = clean(text).lower()
    if word in ("1", "true", "yes", "on"):
        return True
    return False if word in ("0", "false", "no", "off", "none") else None


def parse_flag(text: str) -> bool:
    value = as_switch(text)
    if value is None:
        raise SettingError("Write 1, true, yes or on, or else 0, false, no or off.")
    return value


def parse_integer(text: str) -> int:
    digits = re.sub(r"[_, ](?=\d{3}\b)|_", "", clean(text))
    if not re.fullmatch(r"\+?\d{1,18}", digits):
        raise SettingError("Write a whole number, 0 or more.")
    return int(digits)


def parse_size(text: str) -> int:
    """Bytes. K, M, G and T are powers of 1024, with or without `B` or `iB`."""
    match = _SIZE.fullmatch(re.sub(r"[\s_]|,(?=\d{3})", "", clean(text).lower()))
    if not match:
        raise SettingError("Write a size in bytes, such as 4096, 500MB or 2GiB.")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def parse_share(text: str) -> float:
    match = _SHARE.fullmatch(clean(text).lower())
    share = float(match[1].replace(",", ".")) / (100 if match[2] else 1) if match else -1
    if not 0 <= share <= 1:
        raise SettingError("Write a share from 0 to 1, such as 0.01, or a percentage, such as 1%.")
    return share


def is_age(text: str) -> bool:
    """Whether the text is meant as an age, with any unit or none. If not, it may be a date."""
    return bool(re.fullmatch(r"[0-9]{1,7}(?:[.,][0-9]+)? *[^\W\d]*", clean(text)))


def parse_age(text: str, *, months_are_usual: bool = False) -> float:
    """Seconds. M is months in systemd and ISO 8601 and minutes elsewhere, so it is refused.

    Where ages of months are usual, as in retention, people also write 6m for six months.
    """
    match = _AGE.fullmatch(clean(text))
    if not match:
        raise SettingError("Write it as 90min, 12h, 30d or 8w.")
    count, unit = float(match[1]), match[2]
    if unit == "M" or (unit == "m" and months_are_usual and count <= _MOST_MONTHS):
        raise SettingError(
            f"{unit} can mean minutes or months. Write {count:g}min or {30 * count:g}d."
        )
    return count * _SECONDS[unit[0].lower()]


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}" if size >= 100 else f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"
