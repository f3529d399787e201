"""The evidence of all chunks, or of a fair sample of their tokens and the most suspicious ones."""

from dataclasses import fields, replace

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.blame.evidence import SAMPLE, Evidence, Matrix
from layerdiff_core.rows import BUCKETS, Rows

FAIR_TOKENS = 1536
SUSPICIOUS_TOKENS = 512
_SUSPICIOUS_GAIN = 6.0
_MATRICES = [f.name for f in fields(Evidence) if f.name not in ("token_pairs", "choices")]


class EvidenceSample:
    """A new token takes the column of one that leaves, so the sample is never held twice."""

    def __init__(self) -> None:
        self._held: Evidence | None = None  # with room for more columns than are in use
        self._gains: Matrix = np.zeros((0, 0), np.float32)  # of the columns in use; no NaN

    def add(self, part: Evidence, gains: Matrix) -> None:
        if self._held is None and len(part.token_pairs) <= FAIR_TOKENS:
            self._held, self._gains = part, np.fmax(gains, 0)
            return
        self._held = self._held or Evidence.blank(0, np.zeros(0, SAMPLE))
        used, sites = self._gains.shape[1], len(part.error)
        token_pairs = np.concatenate([self._held.token_pairs[:used], part.token_pairs])
        every = np.zeros((sites, len(token_pairs)), np.float32)
        every[: len(self._gains), :used] = self._gains
        np.fmax(gains, 0, out=every[:, used:])
        keep = _kept(token_pairs, every)
        entering, count = np.flatnonzero(keep[used:]), int(keep.sum())
        places = np.append(np.flatnonzero(~keep[:used]), np.arange(used, count))
        held = self._with_room(self._held, sites, count)
        held.token_pairs[:used] = token_pairs[:used]
        held.token_pairs[places] = token_pairs[used + entering]
        # Cell by cell along the rows, which is several times faster than column by column.
        cells = np.arange(sites)[:, None] * len(held.token_pairs) + places
        for name in _MATRICES:
            getattr(held, name).reshape(-1)[cells] = getattr(part, name).take(entering, axis=1)
        for site in held.choices.keys() | part.choices.keys():
            if site not in held.choices:
                held.choices[site] = np.full((len(held.token_pairs), BUCKETS), np.nan, np.float32)
            held.choices[site][places] = (
                part.choices[site][entering] if site in part.choices else np.nan
            )
        every[:, places] = every[:, used + entering]
        self._gains = every[:, :count]

    def merged(self, sites: int) -> Evidence:
        """In the order of the token pairs. It holds until the next `add`."""
        if (held := self._held) is None:
            return Evidence.blank(sites, np.zeros(0, SAMPLE))
        used = self._gains.shape[1]
        view = replace(
            held,
            token_pairs=held.token_pairs[:used],
            choices={site: values[:used] for site, values in held.choices.items()},
            **{name: getattr(held, name)[:, :used] for name in _MATRICES},
        )
        order = np.argsort(view.token_pairs["pair"])
        if (np.diff(order) < 0).any():
            for matrix in (self._gains, *(getattr(view, name) for name in _MATRICES)):
                matrix[:] = matrix.take(order, axis=1)
            for values in (view.token_pairs, *view.choices.values()):
                values[:] = values[order]
        return view

    def _with_room(self, held: Evidence, sites: int, columns: int) -> Evidence:
        known, room = held.error.shape
        if sites <= known and columns <= room:
            return held
        wider = FAIR_TOKENS + SUSPICIOUS_TOKENS
        self._held = larger = Evidence.blank(sites, np.zeros(wider, SAMPLE))
        larger.token_pairs[:room] = held.token_pairs
        for name in _MATRICES:
            getattr(larger, name)[:known, :room] = getattr(held, name)
        for site, values in held.choices.items():
            larger.choices[site] = np.pad(
                values, ((0, wider - room), (0, 0)), constant_values=np.nan
            )
        return larger


def _kept(token_pairs: Rows, gains: Matrix) -> NDArray[np.bool_]:
    """Choose the columns that stay, and note which of them are still a fair sample."""
    if len(token_pairs) <= FAIR_TOKENS + SUSPICIOUS_TOKENS:
        return np.ones(len(token_pairs), bool)
    fair, numbers = np.flatnonzero(token_pairs["fair"]), token_pairs["pair"]
    by_name = fair[np.lexsort((numbers[fair], token_pairs["name"][fair]))]
    token_pairs["fair"][by_name[FAIR_TOKENS:]] = False
    # Each site's worst column and its earliest bad one come first, then those that err the most.
    score = np.minimum(gains.max(axis=0), 1e6).astype(np.float64)
    place = (token_pairs["position"].astype(np.int64) << 32) + numbers
    for row in gains[gains.max(axis=1) > _SUSPICIOUS_GAIN]:
        bad = np.flatnonzero(row > _SUSPICIOUS_GAIN)
        score[[row.argmax(), bad[place[bad].argmin()]]] += 1e7
    keep = token_pairs["fair"].copy()
    score[keep] = -1
    keep[np.lexsort((numbers, -score))[:SUSPICIOUS_TOKENS]] = True
    return keep
