"""The token behind a column of the sheet, as the pages show it."""

from collections.abc import Mapping
from dataclasses import dataclass

from layerdiff_server.dashboard.grid.sheet import Context, Sheet

Texts = Mapping[int, str] | None  # by token id; None hides both the texts and the ids


@dataclass
class Token:
    index: int  # of its column in the sheet
    text: str  # empty for a row with no token id
    position: int
    step: int
    time: float  # NaN if its pass has none
    rank: int
    request: str
    phase: str
    context: Context


def token_text(token_id: int, texts: Texts) -> str:
    return "" if token_id < 0 or texts is None else texts.get(token_id, f"#{token_id}")


def describe_token(sheet: Sheet, index: int, texts: Texts) -> Token:
    column = sheet.columns[index]
    return Token(
        index=int(index),
        text=token_text(int(column["id"]), texts),
        position=int(column["position"]),
        step=int(column["step"]),
        time=float(column["time"]),
        rank=int(column["rank"]),
        request=sheet.requests[column["request"]],
        phase="decode" if column["decode"] else "prefill",
        context=sheet.contexts[column["context"]],
    )
