"""The exact log-probability of each token that came next, wherever it ranks among the logits.

Within a pass, the next token is the next id. After a sequence's last token it is not known yet,
so that row of logits is held on its device until the model's next pass.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Embedding

from layerdiff.capture.model.adapter import Feed
from layerdiff.capture.model.inspection import peek
from layerdiff.capture.model.models import Model
from layerdiff.capture.trace.tape import main_tensor
from layerdiff.kernels.streams import Download, current_stream
from layerdiff.kernels.tensors import isolated
from layerdiff_core.rows import Rows

_HELD_BYTES = 16 << 20
_MOST_PAIRS = 1 << 20  # of a held row and a fed token
# These bound the float32 scratch memory of a softmax. A CPU is fastest where it fits the cache.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 19, 1 << 22
_PADDED_VOCABULARY = 1.02  # a head may be a little wider or narrower than its embedding table


class _Held(NamedTuple):
    feed: Feed
    logits: Tensor  # [sequences, vocabulary], after each sequence's last token


@dataclass
class NextTokens:
    """One pass's log-probabilities, on their way to the host."""

    within: Download | None = None  # of the id that follows each row of logits
    earlier: Feed | None = None
    across: Download | None = None  # [the earlier pass's sequences, this pass's tokens]

    def resolve(self, feed: Feed, count: int) -> NDArray[np.float32]:
        """As `Pass.logprobs`, for a table of `count` tokens. It waits for the device."""
        batch, length = feed.grid.batch, feed.grid.length
        tokens = feed.tokens.table[: batch * length]
        logprobs = np.full(count, np.nan, np.float32)
        if self.within is not None:
            values = self.within.result().reshape(batch, -1)[:, :-1]
            start = length - values.shape[1]
            table = tokens.reshape(batch, length)
            follows = table["previous"][:, start:] == table["name"][:, start - 1 : -1]
            own = logprobs[: len(tokens)].reshape(batch, length)
            own[:, start:] = np.where(follows, values, np.nan)
        if self.earlier is not None and self.across is not None:
            _continue(logprobs, tokens, _last_names(self.earlier), self.across.result())
        logprobs[: len(tokens)][tokens["previous"] == 0] = np.nan
        return logprobs


@isolated
def read_next_tokens(
    model: Model, feed: Feed, output: object, *, is_head: bool
) -> NextTokens | None:
    """Call it when a recorded call returns. `is_head`: the model's head was called on its own."""
    if not feed.sequences or (feed.ids is None and not is_head):
        return None
    found, logits = NextTokens(), output if is_head else _logits_in(output, model, feed.grid.batch)
    if feed.ids is not None and (held := model.notes.pop("held logits", None)):
        fed = feed.ids.reshape(1, -1)
        if len(held.logits) * fed.numel() <= _MOST_PAIRS:
            found.earlier = held.feed
            found.across = _logprobs(held.logits, fed.expand(len(held.logits), -1))
    if type(logits) is not Tensor or not logits.is_floating_point() or not logits.numel():
        return found
    batch, length, width = feed.grid.batch, feed.grid.length, logits.shape[-1]
    rows = logits.numel() // width // batch
    if logits.shape[:-1] in ((feed.sequences,), (1, feed.sequences), (feed.sequences, 1)):
        last = logits.reshape(-1, width)
    elif feed.ids is not None and rows in (length, feed.grid.kept_logits or None):
        following = feed.ids.reshape(batch, length)[:, -rows:].roll(-1, 1).reshape(-1, 1)
        found.within = _logprobs(logits.reshape(-1, width), following)
        last = logits.reshape(batch, rows, width)[:, -1]
    else:
        return found
    is_first = getattr(model.notes.get("held logits"), "feed", None) is not feed
    if is_first and len(last) == feed.sequences and last.nbytes <= _HELD_BYTES:
        # A copy, since samplers change logits in place.
        model.notes["held logits"] = _Held(feed, last.clone())
    return found


def drop_held_logits(model: Model) -> None:
    model.notes.pop("held logits", None)


def _logits_in(output: object, model: Model, batch: int) -> Tensor | None:
    """The model's own result, so after any scaling or capping of its head's."""
    if isinstance(sampled := peek(output, "next_token_logits"), Tensor):
        return sampled
    output = main_tensor(output)
    if output is None or output.ndim < 2:
        return None
    if "vocabulary" not in model.notes:
        tables = (part for part in model.root.modules() if isinstance(part, Embedding))
        sizes = [table.num_embeddings for table in tables]
        # The largest table may be that of the positions, and then the first is the tokens'.
        model.notes["vocabulary"] = {*sizes[:1], max(sizes, default=0)}
    if output.ndim == 3 and len(output) != batch:  # time comes first
        return None
    width = output.shape[-1]
    fits = (
        min(size, width) * _PADDED_VOCABULARY >= max(size, width)
        for size in model.notes["vocabulary"]
    )
    return output if any(fits) else None


def _logprobs(logits: Tensor, ids: Tensor) -> Download:
    """For [rows, vocabulary] and [rows, any number]."""
    width = logits.shape[1]
    ids = ids.to(logits.device, torch.int64, non_blocking=logits.device.type != "cpu")
    # An id beyond the logits, such as an image's, would be a fatal assertion on a GPU.
    safe = ids.clamp(0, width - 1)
    step = max((_CPU_ELEMENTS if logits.is_cpu else _DEVICE_ELEMENTS) // width, 1)
    pieces = [
        rows.log_softmax(1, dtype=torch.float32).gather(1, wanted)
        for rows, wanted in zip(logits.split(step), safe.split(step), strict=True)
    ]
    values = torch.cat(pieces)
    # NaN stands for a value that is not known, so logits that are NaN give a probability of 0.
    values.masked_fill_(values.isnan(), -torch.inf).masked_fill_(safe != ids, torch.nan)
    return Download(values, current_stream(values.device))


def _last_names(feed: Feed) -> NDArray[np.uint64]:
    """The name of the token that each held row of logits follows, or 0."""
    tokens = feed.tokens.table[: feed.grid.batch * feed.grid.length]
    if not feed.tokens.requests:
        return np.asarray(tokens["name"][feed.grid.length - 1 :: feed.grid.length])
    tokens = tokens[tokens["name"] != 0]
    names = np.zeros(feed.sequences, np.uint64)
    names[tokens["sequence"]] = tokens["name"]  # the last one stays
    if feed.scored is not None:
        return np.pad(names[feed.scored], (0, len(names) - len(feed.scored)))
    return names


def _continue(
    logprobs: NDArray[np.float32],
    tokens: Rows,
    names: NDArray[np.uint64],
    across: NDArray[np.int32],
) -> None:
    """Beams and engines reorder sequences between passes, so rows are found by name."""
    rows = {name: row for row, name in enumerate(names.tolist())}
    waiting = np.isnan(logprobs[: len(tokens)]) & np.isin(tokens["previous"], names)
    for slot in np.flatnonzero(waiting).tolist():
        previous, sequence = tokens["previous"][slot], tokens["sequence"][slot]
        in_place = sequence < len(names) and names[sequence] == previous
        logprobs[slot] = across[sequence if in_place else rows[int(previous)], slot]
