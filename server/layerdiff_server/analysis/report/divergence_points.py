"""Where sampling parted ways: the same prefix, followed by another token in each run."""

import numpy as np

from layerdiff_core.records import TokenFlag
from layerdiff_core.report import Split
from layerdiff_server.analysis.align.occurrences import Occurrences, TokenOccurrence
from layerdiff_server.analysis.read.run_index import RunIndex
from layerdiff_server.analysis.report.compared import Compared
from layerdiff_server.analysis.rounding import row_roundoff

_MOST_SPLITS = 20
# Healthy logits err by a few rounding steps of the largest one.
_TIE_STEPS = 8


def find_splits(compared: Compared) -> list[Split]:
    ours = _branches(
        compared.alignment.candidate_occurrences,
        compared.alignment.baseline_occurrences,
        compared.totals.tokens,
    )
    theirs = _branches(
        compared.alignment.baseline_occurrences,
        compared.alignment.candidate_occurrences,
        compared.totals.tokens,
    )
    step = max(
        (node.unit_roundoff for node in compared.alignment.nodes), default=row_roundoff("float32")
    )
    splits = []
    for stem, occurrence in ours.items():
        other = theirs.get(stem)
        if other is None or not (_was_sampled(occurrence) or _was_sampled(other)):
            continue
        chosen, expected = int(occurrence.token["id"]), int(other.token["id"])
        base = _logits(
            compared.alignment.baseline, compared.alignment.baseline_occurrences.by_prefix[stem]
        )
        cand = _logits(
            compared.alignment.candidate, compared.alignment.candidate_occurrences.by_prefix[stem]
        )
        margin = base[expected] - base[chosen] if {chosen, expected} <= base.keys() else None
        near_tie = None
        if base.get(expected) == max(base.values(), default=0) and cand.get(chosen) == max(
            cand.values(), default=0
        ):
            near_tie = margin is not None and margin <= _TIE_STEPS * step * max(
                abs(base[expected]), 1
            )
        splits.append(
            Split(
                position=int(occurrence.token["position"]),
                baseline_token=expected,
                candidate_token=chosen,
                near_tie=near_tie,
                margin=margin,
            )
        )
        if len(splits) == _MOST_SPLITS:
            break
    return splits


def _branches(
    own: Occurrences, other: Occurrences, compared: set[int]
) -> dict[int, TokenOccurrence]:
    """Tokens that only this run has, by the compared token that they follow."""
    branches: dict[int, TokenOccurrence] = {}
    for prefix_hash, (occurrence, *_) in own.by_prefix.items():
        if prefix_hash not in other.by_prefix:
            token = occurrence.token
            stem = (
                int(token["previous"]) ^ prefix_hash ^ int(token["name"])
            )  # with the same condition
            if stem in compared and token["id"] >= 0:
                branches.setdefault(stem, occurrence)
    return branches


def _was_sampled(occurrence: TokenOccurrence) -> bool:
    """Two prompts may share a prefix too, but a sampled token ends its pass."""
    if occurrence.token["flags"] & int(TokenFlag.DECODE):
        return True
    return not (occurrence.ref.tokens["previous"] == occurrence.token["name"]).any()


def _logits(run: RunIndex, occurrences: list[TokenOccurrence]) -> dict[int, float]:
    for ref, slot in (part for occurrence in occurrences for part in occurrence.parts):
        for _, tensor in ref.structure.logits:
            item = run.load(ref)
            row = item.axes[item.layout.tensors[tensor].axis, slot]
            if row >= 0:
                top = item.top_of(tensor)[row]
                known = np.isfinite(top["values"])
                return dict(
                    zip(top["ids"][known].tolist(), top["values"][known].tolist(), strict=True)
                )
    return {}
