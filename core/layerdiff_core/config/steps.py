"""Which forward passes to record. docs/settings.md describes the syntax."""

import re
from dataclasses import dataclass

from layerdiff_core.config.globs import RuleError, number_range
from layerdiff_core.config.typed_text import clean_list

_ONE_IN = re.compile(r"(?:\bevery ?[:=]?|\b(?:1|one) ?(?:in|-in-) ?|%) ?(?=\d)")
# No list of steps has an item like 000, nor a range like the 500-2 of "1,500-2,500".
_THOUSANDS = re.compile(r"\d,0\d\d(?!\d)|\d,\d{3} ?- ?\d{1,2},\d{3}(?!\d)")
_ITEM = re.compile(
    r"(?:(?P<low>\d{1,18})(?P<dash>-(?P<high>\d{0,18}))?|\*|all)?(?:/(?P<stride>\d{1,18}))?"
)


@dataclass(frozen=True)
class Steps:
    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, text: str) -> "Steps":
        """Empty text means every step. Anything unreadable raises `RuleError`."""
        if _THOUSANDS.search(text):
            plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text.strip())
            raise RuleError(f"A comma separates steps, so leave it out of a number: {plain[:100]}.")
        text = _ONE_IN.sub("*/", clean_list(text).lower())
        text = re.sub(r" ?(?:-|\.\.|\bto\b) ?", "-", text)
        text = re.sub(r" ?/ ?", "/", text)
        text = re.sub(r"(?<=[\d-]) \*/", "/", text)  # "100-200 every 10"
        items = re.findall(r"[^,; \[\]]+", text) or ["*"]
        return cls(tuple(map(_parse_item, items)))

    def __contains__(self, step: int) -> bool:
        return any(step in each for each in self.ranges)


def _parse_item(item: str) -> range:
    match = _ITEM.fullmatch(item)
    if match and match["stride"] and match["low"] and not match["dash"]:
        match = _ITEM.fullmatch(item[1:]) if match["low"] == "1" else None  # "1/10" is one in ten
    if not match:
        raise RuleError(
            f"{item[:100]!r} does not name steps. Write a list such as 0,5-9,100- "
            "or one in N as every:10."
        )
    stride = int(match["stride"] or 1)
    if not stride:
        raise RuleError("One step in 0 is no step. Write every:1 or more.")
    low = match["low"] or ""
    return number_range(low, match["high"] if match["dash"] else low)[::stride]
