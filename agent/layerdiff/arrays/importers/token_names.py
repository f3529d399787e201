"""Names an imported pass's tokens from the ids, positions and lengths that were dumped with it."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.arrays.importers.dump import Forward
from layerdiff.arrays.tokens import GivenTokens
from layerdiff.capture.model.grid import Grid
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TOKEN, TokenFlag

Integers = NDArray[np.int64]


class TokenNamer:
    """Follows one rank's sequences from pass to pass."""

    def __init__(self) -> None:
        self._ends: dict[Hashable, tuple[int, int]] = {}  # a sequence's length and last name
        self._last_step = 0

    def name(self, forward: Forward, step: int, index: int) -> GivenTokens | None:
        """None if the dump does not tell. `index` counts the passes of one step."""
        if "ids" not in forward.batch:
            return None
        from layerdiff.arrays.importers.tensor_files import load

        batch = {role: load(saved) for role, saved in forward.batch.items()}
        ids = _integers(batch["ids"])
        if ids is None or ids.ndim not in (1, 2) or not ids.size:
            return None
        if step > self._last_step + 1:  # the tokens of the steps between are not known
            self._ends.clear()
        self._last_step = step
        positions = _positions(_integers(batch.get("positions")), ids.shape)
        real = _real_tokens(_integers(batch.get("mask")), ids.shape)
        sequences = _sequences(ids.shape, positions, real, _integers(batch.get("lengths")))
        requests = _requests(batch.get("requests"), len(sequences))

        table = np.zeros(ids.size, TOKEN)
        table["id"], table["flags"] = ids.reshape(-1), TokenFlag.PADDING
        for number, places in enumerate(sequences):
            own = table["id"][places].tolist()
            length, last = self._ends.get(requests[number], (0, 0))
            # Without positions, only a token that comes alone continues its sequence.
            start = length * (len(own) == 1) if positions is None else int(positions[places[0]])
            may_have_prefix = start or (positions is None and len(own) == 1 and step)
            if start and start == length:
                seed = previous = last
            elif may_have_prefix or forward.training or not forward.causal:
                # These rows depend on more than the dumped tokens, so name them by place too.
                whole = [] if forward.causal else own
                seed, previous = seed_name("dump", step, index, number, start, *whole), 0
            else:
                seed, previous = seed_name(), 0
            names = chain_names(seed, own)
            self._ends[requests[number]] = (start + len(own), names[-1])
            table["name"][places] = np.array(names, np.uint64)
            table["previous"][places] = np.array([previous, *names[:-1]], np.uint64)
            table["position"][places] = start + np.arange(len(own))
            table["sequence"][places] = number
            table["flags"][places] = TokenFlag.DECODE if start and len(own) == 1 else 0
        return GivenTokens(table, Grid(*np.atleast_2d(ids).shape), is_packed=ids.ndim == 1)


def _integers(value: Any) -> Integers | None:
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError, ValueError):  # ragged, bfloat16 or needing a gradient
        return None
    return array.astype(np.int64) if array.dtype.kind in "iub" else None


def _positions(given: Integers | None, shape: tuple[int, ...]) -> Integers | None:
    if given is None or given.shape not in (shape, shape[-1:], (1, shape[-1])):
        return None
    return np.resize(given, shape).reshape(-1)  # one row may stand for the whole batch


def _real_tokens(mask: Integers | None, shape: tuple[int, ...]) -> Integers:
    """The places that are not padding. A mask covers the cached tokens too."""
    fits = mask is not None and mask.ndim == len(shape) == 2
    if mask is not None and fits and len(mask) == shape[0] and mask.shape[1] >= shape[1]:
        return np.flatnonzero(mask[:, -shape[1] :])
    return np.arange(np.prod(shape))


def _sequences(
    shape: tuple[int, ...], positions: Integers | None, real: Integers, lengths: Integers | None
) -> list[Integers]:
    """The places of each sequence's tokens."""
    breaks = np.diff(real // shape[-1]) != 0
    if positions is not None:
        breaks |= np.diff(positions[real]) != 1
    if lengths is not None and lengths.ndim == len(shape) == 1:
        if positions is not None:
            # Two requests can happen to have consecutive positions.
            ends = iter(lengths.tolist())
            end = next(ends, None)
            for place, position in enumerate(positions[:-1].tolist()):
                if breaks[place] or position + 1 == end:
                    breaks[place], end = True, next(ends, None)
        elif len(lengths) == len(real):
            breaks[:] = True
        elif lengths.sum() == len(real) and lengths.min() > 0:
            breaks[np.cumsum(lengths)[:-1] - 1] = True
    return [places for places in np.split(real, np.flatnonzero(breaks) + 1) if len(places)]


def _requests(given: Any, count: int) -> list[Hashable]:
    """What identifies each sequence across passes: the engine's own id, or else its slot."""
    listed = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(listed, list) and len(listed) == count:
        return [str(request) for request in listed]
    return list(range(count))
