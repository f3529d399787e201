"""Token ids as a user gives them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.model.grid import Grid
from layerdiff.capture.state.sampling import is_sampled
from layerdiff.capture.trace.shapes import Axis
from layerdiff_core.naming import bidirectional_names, chain_names, seed_name
from layerdiff_core.records import TOKEN, TokenFlag
from layerdiff_core.rows import Rows

_REMEMBERED = 1 << 16  # sequences that a later block may continue


class GivenTokens(NamedTuple):
    table: Rows  # TOKEN, batch × length of them
    grid: Grid
    sampled: NDArray[np.bool_] | None = None  # by sequence, unless all are recorded
    is_packed: bool = False  # its one batch row holds several sequences

    @property
    def is_idle(self) -> bool:
        return self.sampled is not None and not self.sampled.any()

    @property
    def last_rows(self) -> tuple[Axis, int]:
        """The axis and row count of a tensor that has a row for each sequence's last token."""
        if self.is_packed:
            return Axis("last"), int(self.table["sequence"].max()) + 1
        return Axis("tail", 1), self.grid.batch


class Sampler:
    """Applies LAYERDIFF_SAMPLE. A request is drawn by its prompt, and its later steps follow."""

    def __init__(self) -> None:
        self._drawn: dict[int, bool] = {}  # by the name of a sequence's last token

    def draw(self, tokens: GivenTokens, share: float) -> GivenTokens:
        if share >= 1:
            return tokens
        real = tokens.table[tokens.table["flags"] & TokenFlag.PADDING == 0]
        sampled = np.zeros(int(tokens.table["sequence"].max()) + 1, bool)
        for sequence in np.unique(real["sequence"]):
            own = real[real["sequence"] == sequence]
            drawn = self._drawn.get(int(own["previous"][0]))
            drawn = is_sampled(own["id"].tolist(), share) if drawn is None else drawn
            sampled[sequence] = self._drawn[int(own["name"][-1])] = drawn
        if len(self._drawn) > _REMEMBERED:
            self._drawn = dict(list(self._drawn.items())[_REMEMBERED // 2 :])
        return tokens._replace(sampled=sampled)


def as_numpy(value: Any) -> NDArray[Any]:
    """From a list, or an array of any library."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    speaks_numpy = hasattr(value, "__array__") or not hasattr(value, "__dlpack__")
    return np.asarray(value) if speaks_numpy else np.from_dlpack(value)


def given_tokens(ids: Any, mask: Any = None, past: int = 0, causal: bool = True) -> GivenTokens:
    """The first `past` columns are in a cache, and have no rows. A 0 in `mask` marks padding."""
    values = np.atleast_2d(as_numpy(ids))
    real = np.ones(values.shape, bool) if mask is None else np.atleast_2d(as_numpy(mask)) != 0
    if values.ndim != 2 or values.dtype.kind not in "iu" or not 0 <= past < values.shape[1]:
        raise ValueError(
            f"ids must be integers of shape [batch, tokens] with more than {past} tokens, "
            f"not {values.dtype} of shape {list(values.shape)}"
        )
    if real.shape != values.shape:
        raise ValueError(f"the mask has shape {list(real.shape)}, and ids {list(values.shape)}")
    table = np.zeros(values.shape, TOKEN)
    table["flags"], table["sequence"] = TokenFlag.PADDING, np.arange(len(values))[:, None]
    is_decode = past and values.shape[1] == past + 1
    for row, own, kept in zip(table, values, real, strict=True):
        names = (chain_names if causal else bidirectional_names)(seed_name(), own[kept].tolist())
        row["name"][kept], row["previous"][kept] = names, [0, *names][: len(names)]
        row["id"][kept], row["position"][kept] = own[kept], np.arange(len(names))
        row["flags"][kept] = TokenFlag.DECODE * is_decode if causal else TokenFlag.BIDIRECTIONAL
    return GivenTokens(table[:, past:].reshape(-1), Grid(len(values), values.shape[1] - past))
