"""How each token was scheduled: its batch, its slot, its chunk, its cache hit and its process."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_core.format.frame import StreamInfo
from layerdiff_core.records import TokenFlag

Facts = dict[str, NDArray[Any]]  # by name, a value for each token


def schedule_facts(run: RunIndex, tokens: Sequence[tuple[PassRef, int]]) -> Facts:
    """`tokens` gives each token's pass, and its index there."""
    by_pass: dict[PassRef, list[tuple[int, int]]] = {}
    for row, (ref, slot) in enumerate(tokens):
        by_pass.setdefault(ref, []).append((row, slot))
    parts = [
        _facts_of(ref, run.streams[ref.frame.stream], [slot for _, slot in own])
        | {"pass": np.full(len(own), number)}
        for number, (ref, own) in enumerate(by_pass.items())
    ]
    rows = np.argsort([row for own in by_pass.values() for row, _ in own])
    return {name: np.concatenate([part[name] for part in parts])[rows] for name in parts[0]}


def complexity(run: RunIndex, ref: PassRef) -> NDArray[np.int64]:
    """For each of a pass's tokens, a number that is lower for a plainer schedule.

    The plainest is an eager prefill of one whole prompt, with no cache hit.
    """
    real = np.flatnonzero(ref.tokens["flags"] & int(TokenFlag.PADDING) == 0)
    numbers = np.zeros(len(ref.tokens), np.int64)
    if len(real):
        facts = _facts_of(ref, run.streams[ref.frame.stream], real.tolist())
        features = sum(facts[name].astype(np.int64) for name in ("hit", "graph", "decode", "later"))
        numbers[real] = (features << 32) + facts["batch"]
    return numbers


def replica_name(stream: StreamInfo) -> str:
    host = f" on {stream.host}" if stream.host else ""
    rank = f" (rank {stream.rank})" if stream.world_size > 1 else ""
    return f"process {stream.pid or stream.id[:8]}{host}{rank}"


def _facts_of(ref: PassRef, stream: StreamInfo, slots: list[int]) -> Facts:
    real = ref.tokens[ref.tokens["flags"] & int(TokenFlag.PADDING) == 0]
    tokens, schedule = ref.tokens[slots], ref.schedule
    sequences, numbers = np.unique(real["sequence"], return_inverse=True)
    first, last = np.full(len(sequences), 1 << 30), np.zeros(len(sequences), int)
    np.minimum.at(first, numbers, real["position"])
    np.maximum.at(last, numbers, real["position"])
    own, sequence = np.searchsorted(sequences, tokens["sequence"]), tokens["sequence"].astype(int)
    cached = np.array(schedule.cached)[sequence] if schedule and schedule.cached else 0 * sequence
    decode = tokens["flags"] & int(TokenFlag.DECODE) != 0
    of_pass = {
        "replica": replica_name(stream),
        "host": stream.host,
        "rank": ref.rank,
        "graph": bool(schedule and schedule.graph),
        "batch": (schedule and schedule.batch_size) or len(sequences),
        "tokens": (schedule and schedule.batch_tokens) or len(real),
    }
    return {name: np.full(len(slots), value) for name, value in of_pass.items()} | {
        "request": np.array([f"{stream.id} {ref.request_of(n)}" for n in sequence.tolist()]),
        "slot": np.array(schedule.slots)[sequence] if schedule and schedule.slots else sequence,
        "hit": cached > 0,
        "cached": cached,
        "decode": decode,
        "later": ~decode & (first[own] > cached),
        "position": tokens["position"].astype(int),
        "length": last[own] + 1,
    }
