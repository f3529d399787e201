"""Token ids as a user gives them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.state.switches import switches
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.naming import bidirectional_names, chain_names, seed_name
from layerdiff_core.notices import warn_once
from layerdiff_core.records import TOKEN, TokenFlag
from layerdiff_core.rows import Rows


class GivenTokens(NamedTuple):
    table: Rows  # TOKEN, batch × length of them
    batch: int
    length: int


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
    return GivenTokens(table[:, past:].reshape(-1), len(values), values.shape[1] - past)


def tokens_or_warning(ids: Any, mask: Any, past: int, causal: bool) -> GivenTokens | None:
    if not switches.enabled():
        return None
    try:
        return given_tokens(ids, mask, past, causal)
    except Exception as error:
        pass_on_interrupt(error)
        warn_once("tokens", f"dumper.tokens is ignored: {error}.")
        return None
