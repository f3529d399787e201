"""Where sampling parted ways: the same prefix, followed by another token in each run."""

import numpy as np

from layerdiff_core.records import TokenFlag
from layerdiff_core.report import Split
from layerdiff_server.analysis.alignment import Alignment
from layerdiff_server.analysis.rounding import row_roundoff
from layerdiff_server.analysis.run_index import RunIndex
from layerdiff_server.analysis.visits import Visit, Visits

_MOST_SPLITS = 20
# Healthy logits err by a few rounding steps of the largest one.
_TIE_STEPS = 8


def find_splits(alignment: Alignment) -> list[Split]:
    ours = _branches(alignment.candidate_visits, alignment.baseline_visits, alignment.compared)
    theirs = _branches(alignment.baseline_visits, alignment.candidate_visits, alignment.compared)
    step = max((node.step for node in alignment.nodes), default=row_roundoff("float32"))
    splits = []
    for stem, visit in ours.items():
        other = theirs.get(stem)
        if other is None or not (_was_sampled(visit) or _was_sampled(other)):
            continue
        chosen, expected = int(visit.token["id"]), int(other.token["id"])
        base = _logits(alignment.baseline, alignment.baseline_visits.by_name[stem])
        cand = _logits(alignment.candidate, alignment.candidate_visits.by_name[stem])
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
                position=int(visit.token["position"]),
                baseline_token=expected,
                candidate_token=chosen,
                near_tie=near_tie,
                margin=margin,
            )
        )
        if len(splits) == _MOST_SPLITS:
            break
    return splits


def _branches(own: Visits, other: Visits, compared: set[int]) -> dict[int, Visit]:
    """Tokens that only this run has, by the compared token that they follow."""
    branches: dict[int, Visit] = {}
    for name, (visit, *_) in own.by_name.items():
        if name not in other.by_name:
            token = visit.token
            stem = int(token["previous"]) ^ name ^ int(token["name"])  # with the same condition
            if stem in compared and token["id"] >= 0:
                branches.setdefault(stem, visit)
    return branches


def _was_sampled(visit: Visit) -> bool:
    """Two prompts may share a prefix too, but a sampled token ends its pass."""
    if visit.token["flags"] & int(TokenFlag.DECODE):
        return True
    return not (visit.ref.tokens["previous"] == visit.token["name"]).any()


def _logits(run: RunIndex, visits: list[Visit]) -> dict[int, float]:
    for ref, slot in (part for visit in visits for part in visit.parts):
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
