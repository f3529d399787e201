"""The log-probabilities of the tokens that really came next, in both runs."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.grouping import ordinals, run_starts
from layerdiff_analysis.read.logprobs import NOT_KEPT
from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_core.models.report import SequenceRatio
from layerdiff_core.records import TOKEN, TokenFlag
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
_SCORED = np.dtype([*_PAIR.descr[:4], ("logprob", "<f8"), ("request", "<i4")])


@dataclass(frozen=True)
class NextTokens:
    pairs: Rows  # the tokens whose log p both runs know
    requests: list[str]  # the candidate's
    request_of: NDArray[np.int32]  # for each pair, which of them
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
        order, gaps = np.argsort(self.request_of, kind="stable"), self.gaps
        spans = pairwise(run_starts(self.request_of[order]).tolist())
        found = []
        for own in sorted((order[start:stop] for start, stop in spans), key=lambda own: own[0]):
            decoded = own[self.pairs["decoded"][own]]
            counted = decoded if len(decoded) else own
            total = sum(gaps[counted].tolist())
            found.append(
                SequenceRatio(
                    request=self.requests[self.request_of[own[0]]],
                    first_position=int(self.pairs["position"][counted].min()),
                    tokens=len(counted),
                    log_ratio=total,
                    ratio=_exp(total),
                )
            )
        return found


def pair_next_tokens(baseline: RunIndex, candidate: RunIndex, roots: tuple[str, str]) -> NextTokens:
    """Pair a token's nth copy with the baseline's nth or, in an audit, with the first."""
    (theirs, _), (ours, requests) = _scored(baseline, roots[0]), _scored(candidate, roots[1])
    theirs = theirs[np.argsort(theirs["name"], kind="stable")]
    first, end = (theirs["name"].searchsorted(ours["name"], side) for side in ("left", "right"))
    copy = ordinals(ours["name"])
    is_paired = (end > first) & ((copy > 0) | (baseline is not candidate))
    nth = first + copy * ((first + copy < end) & (baseline is not candidate))
    ours, theirs = ours[is_paired], theirs[nth[is_paired]]
    is_kept = (ours["logprob"] != NOT_KEPT) & (theirs["logprob"] != NOT_KEPT)
    ours, theirs, pairs = ours[is_kept], theirs[is_kept], np.zeros(is_kept.sum(), _PAIR)
    for column in ("name", "previous", "position"):
        pairs[column] = ours[column]
    pairs["decoded"] = ours["decoded"] | theirs["decoded"]
    pairs["baseline"], pairs["candidate"] = theirs["logprob"], ours["logprob"]
    return NextTokens(pairs, requests, ours["request"], int((~is_kept).sum()))


def _scored(run: RunIndex, root: str) -> tuple[Rows, list[str]]:
    """Once for each request and token, whatever the number of ranks and calls that saw it."""
    passes = [ref for ref in run.passes if ref.root == root and not np.isnan(ref.logprobs).all()]
    if not passes or _has_several_conditions(passes):  # then equal names are not equal prefixes
        return np.zeros(0, _SCORED), []
    tokens = np.concatenate([ref.tokens for ref in passes], dtype=TOKEN)
    scored, requests = np.zeros(len(tokens), _SCORED), dict[str, int]()
    for column in ("name", "previous", "position"):
        scored[column] = tokens[column]
    scored["decoded"] = tokens["flags"] & int(TokenFlag.DECODE) != 0
    scored["logprob"] = np.concatenate([ref.logprobs for ref in passes])
    scored["request"] = [
        requests.setdefault(ref.request_of(sequence), len(requests))
        for ref in passes
        for sequence in ref.tokens["sequence"].tolist()
    ]
    is_causal = tokens["flags"] & int(TokenFlag.BIDIRECTIONAL) == 0
    scored = scored[is_causal & ~np.isnan(scored["logprob"])]
    return scored[ordinals(scored["request"], scored["name"]) == 0], list(requests)


def _has_several_conditions(passes: list[PassRef]) -> bool:
    return len({row.tobytes() for ref in passes for row in ref.conditions}) > 1


def _exp(value: float) -> float:
    return float(np.exp(min(value, _LARGEST_EXPONENT)))
