"""The log-probabilities of the tokens that really came next, in both runs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from layerdiff_core.records import TokenFlag
from layerdiff_core.report import SequenceRatio
from layerdiff_server.analysis.read.run_index import PassRef, RunIndex

_LISTED_SEQUENCES = 1000
_LARGEST_EXPONENT = 700.0


class _Scored(NamedTuple):
    name: int
    logprob: float
    decoded: bool
    position: int
    request: str


def next_token_figures(
    baseline: RunIndex, candidate: RunIndex, roots: tuple[str, str]
) -> dict[str, Any]:
    """Fields of `OutputEffect`. The nth copy of a token is held against the baseline's nth."""
    theirs: dict[int, list[_Scored]] = {}
    for token in _scored(baseline, roots[0]):
        theirs.setdefault(token.name, []).append(token)
    copies: dict[int, int] = {}
    pairs, unknown = [], 0
    for token in _scored(candidate, roots[1]):
        if others := theirs.get(token.name):
            copies[token.name] = copy = copies.get(token.name, -1) + 1
            other = others[copy if copy < len(others) else 0]
            if np.inf in (token.logprob, other.logprob):
                unknown += 1
            else:
                pairs.append((other, token))
    figures: dict[str, Any] = {
        "logprob_tokens": len(pairs) + unknown,
        "logprob_tokens_unknown": unknown,
    }
    if not pairs:
        return figures
    before, after = np.array([[a.logprob, b.logprob] for a, b in pairs]).T
    with np.errstate(invalid="ignore"):
        gaps = np.where(before == after, 0, after - before)
    sequences = _sequences(pairs, gaps.tolist())
    logs = [each.log_ratio or 0.0 for each in sequences]
    return figures | {
        "logprob_diff_mean": float(np.abs(gaps).mean()),
        "logprob_diff_max": float(np.abs(gaps).max()),
        "perplexity_baseline": _exp(-before.mean()),
        "perplexity_candidate": _exp(-after.mean()),
        "sequence_count": len(sequences),
        "sequence_ratio_min": _exp(min(logs)),
        "sequence_ratio_max": _exp(max(logs)),
        "sequences": sequences
        if len(sequences) <= _LISTED_SEQUENCES
        else sorted(sequences, key=lambda each: -abs(each.log_ratio or 0))[:_LISTED_SEQUENCES],
    }


def _sequences(pairs: list[tuple[_Scored, _Scored]], gaps: list[float]) -> list[SequenceRatio]:
    by_request: dict[str, list[tuple[bool, int, float]]] = {}
    for (other, token), gap in zip(pairs, gaps, strict=True):
        entry = other.decoded or token.decoded, token.position, gap
        by_request.setdefault(token.request, []).append(entry)
    found = []
    for request, entries in by_request.items():
        entries = [entry for entry in entries if entry[0]] or entries
        total = sum(gap for _, _, gap in entries)
        found.append(
            SequenceRatio(
                request=request,
                first_position=min(position for _, position, _ in entries),
                tokens=len(entries),
                log_ratio=total,
                ratio=_exp(total),
            )
        )
    return found


def _scored(run: RunIndex, root: str) -> Iterator[_Scored]:
    """Once for each request and token, whatever the number of ranks and calls that saw it."""
    passes = [ref for ref in run.passes if ref.root == root and not np.isnan(ref.logprobs).all()]
    if _has_several_conditions(passes):  # then equal names are not equal prefixes
        return
    seen: set[tuple[str, int]] = set()
    for ref in passes:
        causal = ref.tokens["flags"] & int(TokenFlag.BIDIRECTIONAL) == 0
        known = causal & ~np.isnan(ref.logprobs)
        listed = zip(ref.tokens[known].tolist(), ref.logprobs[known].tolist(), strict=True)
        for (name, _, _, position, sequence, flags), logprob in listed:
            if (key := (ref.request_of(sequence), name)) not in seen:
                seen.add(key)
                yield _Scored(name, logprob, bool(flags & int(TokenFlag.DECODE)), position, key[0])


def _has_several_conditions(passes: list[PassRef]) -> bool:
    return len({row.tobytes() for ref in passes for row in ref.conditions}) > 1


def _exp(value: float) -> float:
    return float(np.exp(min(value, _LARGEST_EXPONENT)))
