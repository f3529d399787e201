"""The log-probabilities of the tokens that really came next, in both runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.read.logprobs import NOT_KEPT
from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_core.models.report import SequenceRatio
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import Rows

_LISTED_SEQUENCES = 1000
_LARGEST_EXPONENT = 700.0
_MASKED = -1e4  # below this, a log-probability only tells how the dtype writes a masked logit
_PAIR = np.dtype(
    [
        ("name", "<u8"),
        ("previous", "<u8"),  # the token whose logits gave the two values
        ("position", "<i4"),
        ("decoded", "?"),  # by either run
        ("baseline", "<f8"),
        ("candidate", "<f8"),
    ]
)


class _Scored(NamedTuple):
    name: int
    previous: int
    logprob: float
    decoded: bool
    position: int
    request: str


@dataclass(frozen=True)
class NextTokens:
    pairs: Rows  # the tokens whose log p both runs know
    requests: list[str]  # the candidate's, for each pair
    unknown: int  # tokens that both runs scored, and whose log p one of them did not keep

    @property
    def gaps(self) -> NDArray[np.float64]:
        """The candidate's log p less the baseline's."""
        before, after = self.pairs["baseline"], self.pairs["candidate"]
        with np.errstate(invalid="ignore"):
            return np.where(np.maximum(before, after) < _MASKED, 0, after - before)

    def figures(self) -> dict[str, Any]:
        """Fields of `OutputEffect`."""
        counts = {
            "logprob_tokens": len(self.pairs) + self.unknown,
            "logprob_tokens_unknown": self.unknown,
        }
        if not len(self.pairs):
            return counts
        gaps, sequences = np.abs(self.gaps), self._sequences()
        logs = [each.log_ratio or 0.0 for each in sequences]
        return counts | {
            "logprob_diff_mean": float(gaps.mean()),
            "logprob_diff_max": float(gaps.max()),
            "perplexity_baseline": _exp(-self.pairs["baseline"].mean()),
            "perplexity_candidate": _exp(-self.pairs["candidate"].mean()),
            "sequence_count": len(sequences),
            "sequence_ratio_min": _exp(min(logs)),
            "sequence_ratio_max": _exp(max(logs)),
            "sequences": sequences
            if len(sequences) <= _LISTED_SEQUENCES
            else sorted(sequences, key=lambda each: -abs(each.log_ratio or 0))[:_LISTED_SEQUENCES],
        }

    def _sequences(self) -> list[SequenceRatio]:
        by_request: dict[str, list[tuple[bool, int, float]]] = {}
        facts = self.pairs[["decoded", "position"]].tolist()
        for request, fact, gap in zip(self.requests, facts, self.gaps.tolist(), strict=True):
            by_request.setdefault(request, []).append((*fact, gap))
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


def pair_next_tokens(baseline: RunIndex, candidate: RunIndex, roots: tuple[str, str]) -> NextTokens:
    """Pair a token's nth copy with the baseline's nth or, in an audit, with the first."""
    theirs: dict[int, list[_Scored]] = {}
    for token in _scored(baseline, roots[0]):
        theirs.setdefault(token.name, []).append(token)
    copies: dict[int, int] = {}
    pairs, requests, unknown = [], [], 0
    for token in _scored(candidate, roots[1]):
        if not (others := theirs.get(token.name)):
            continue
        copies[token.name] = copy = copies.get(token.name, -1) + 1
        if baseline is candidate and not copy:
            continue
        other = others[copy if copy < len(others) and baseline is not candidate else 0]
        if NOT_KEPT in (token.logprob, other.logprob):
            unknown += 1
            continue
        place = token.name, token.previous, token.position, token.decoded or other.decoded
        pairs.append((*place, other.logprob, token.logprob))
        requests.append(token.request)
    return NextTokens(np.array(pairs, _PAIR), requests, unknown)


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
        for (name, previous, _, position, sequence, flags), logprob in listed:
            if (key := (ref.request_of(sequence), name)) not in seen:
                seen.add(key)
                decoded = bool(flags & int(TokenFlag.DECODE))
                yield _Scored(name, previous, logprob, decoded, position, key[0])


def _has_several_conditions(passes: list[PassRef]) -> bool:
    return len({row.tobytes() for ref in passes for row in ref.conditions}) > 1


def _exp(value: float) -> float:
    return float(np.exp(min(value, _LARGEST_EXPONENT)))
