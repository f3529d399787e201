"""How an engine ran one pass: what it knew of the batch, beyond what the tokens show."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_Count = Annotated[int, Field(ge=0, lt=1 << 31)]


class Schedule(BaseModel):
    """Each tuple is empty, or has an entry for each of the pass's sequences.

    What is left out is read from the pass's tokens, or is unknown.
    """

    model_config = ConfigDict(frozen=True)

    batch_size: _Count | None = None  # sequences in the batch, recorded or not
    batch_tokens: _Count | None = None  # their tokens in this pass, without padding
    graph: bool | None = None  # the pass was a replay of a captured graph
    slots: tuple[_Count, ...] = ()  # places in the batch, where they are not 0, 1, 2, …
    cached: tuple[_Count, ...] = ()  # tokens that the request took from the prefix cache
    # By sequence, in a request's first pass: the ids of those tokens, which a replay must feed.
    cached_ids: dict[int, tuple[_Count, ...]] = {}
