"""KL, JS and top-k overlap of rows that arrive in blocks of columns."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from layerdiff.exact.blocks import Floats

Blocks = Callable[[], Iterable[tuple[Floats, Floats]]]


def default_k(width: int) -> int:
    # The top 8 of 8 experts would always overlap fully.
    return 8 if width > 8 else max(1, width // 4)


def divergences(blocks: Blocks, rows: int, probabilities: bool) -> tuple[Floats, Floats]:
    """KL(reference ‖ candidate) and JS of each row, in nats. `blocks` is read twice."""
    totals = np.full((2, rows), -np.inf)
    broken = np.zeros(rows, bool)
    for pair in blocks():
        logs, unusable = _log_weights(*pair, probabilities)
        totals = np.logaddexp(totals, _logsumexp(logs))
        broken |= unusable
    empty = np.isneginf(totals)  # every entry masked
    broken |= empty[0] != empty[1]
    totals[empty] = 0

    kl, js = np.zeros(rows), np.zeros(rows)
    for pair in blocks():
        log_p, log_q = _log_weights(*pair, probabilities)[0] - totals[..., None]
        log_middle = np.where(log_p == log_q, log_p, np.logaddexp(log_p, log_q) - math.log(2))
        kl += _relative_entropy(log_p, log_q)
        js += (_relative_entropy(log_p, log_middle) + _relative_entropy(log_q, log_middle)) / 2
    kl[broken], js[broken] = np.inf, math.log(2)
    return np.maximum(kl, 0), np.clip(js, 0, math.log(2))


def top_overlap(blocks: Blocks, rows: int, k: int) -> Floats:
    """The share of each reference row's k largest entries that are among the candidate's."""
    values, ids = np.zeros((2 * rows, 0)), np.zeros((2 * rows, 0), np.int64)
    start = 0
    for pair in blocks():
        block = np.concatenate(pair)
        columns = np.broadcast_to(np.arange(start, start + block.shape[1]), block.shape)
        start += block.shape[1]
        values = np.hstack([values, np.where(np.isnan(block), -np.inf, block)])
        ids = np.hstack([ids, columns])
        kept = _largest(values, min(k, values.shape[1]))
        values, ids = values[kept].reshape(2 * rows, -1), ids[kept].reshape(2 * rows, -1)
    both = np.sort(np.hstack([ids[:rows], ids[rows:]]), axis=1)
    return np.asarray((both[:, 1:] == both[:, :-1]).sum(axis=1) / ids.shape[1])


def _largest(values: Floats, k: int) -> NDArray[np.bool_]:
    """Marks k entries of each row. Ties go to the lower column."""
    cut = np.partition(values, -k, axis=1)[:, -k, None]
    above, tied = values > cut, values == cut
    room = k - above.sum(axis=1, keepdims=True)
    return np.asarray(above | (tied & (tied.cumsum(axis=1) <= room)))


def _log_weights(
    reference: Floats, candidate: Floats, probabilities: bool
) -> tuple[Floats, NDArray[np.bool_]]:
    logs = np.stack([reference, candidate])
    if probabilities:
        if (logs < 0).any():
            raise ValueError("probabilities=True, but a value is negative. For logits, omit it.")
        logs = np.log(logs)
    nan, infinite = np.isnan(logs), np.isposinf(logs)
    logs[nan | infinite] = -np.inf
    return logs, np.any((nan[0] != nan[1]) | (infinite[0] != infinite[1]), axis=1)


def _logsumexp(logs: Floats) -> Floats:
    peak = np.nan_to_num(logs.max(axis=-1), neginf=0)
    return np.asarray(peak + np.log(np.exp(logs - peak[..., None]).sum(axis=-1)))


def _relative_entropy(log_p: Floats, log_q: Floats) -> Floats:
    p = np.exp(log_p)
    return np.asarray(np.where(p > 0, p * (log_p - log_q), 0).sum(axis=1))
