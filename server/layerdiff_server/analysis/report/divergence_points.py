"""Where sampling parted ways: the same prefix, followed by another token in each run."""

from itertools import islice

import numpy as np

from layerdiff_core.records import TokenFlag
from layerdiff_core.report import Split
from layerdiff_server.analysis.align.alignment import Alignment
from layerdiff_server.analysis.align.occurrences import Occurrences, TokenOccurrence
from layerdiff_server.analysis.blame.evidence import Mark
from layerdiff_server.analysis.read.run_index import RunIndex
from layerdiff_server.analysis.report.compared import Compared
from layerdiff_server.analysis.rounding import row_roundoff

_MOST_SPLITS = 20
_GREEDY_STEPS = 24  # a sampler seldom takes the top token half as often in a row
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
        tie = _TIE_STEPS * step * max(abs(base.get(expected, 0)), 1)
        tops = (max(base.values(), default=0), max(cand.values(), default=0))
        if (base.get(expected), cand.get(chosen)) == tops:
            near_tie = margin is not None and margin <= tie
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


def changed_output(compared: Compared, splits: list[Split]) -> str | None:
    """Where a greedy output changed, and no near tie explains it."""
    alignment = compared.alignment
    sides = (
        (alignment.baseline, alignment.baseline_occurrences),
        (alignment.candidate, alignment.candidate_occurrences),
    )
    split = next((split for split in splits if not split.near_tie), None)
    if split is not None and split.near_tie is None and _same_settings(alignment):
        split = None  # a penalty moves the scores, so the logits cannot show a tie
    if split is None or not any(_is_greedy(*side) for side in sides):
        return None
    if split.near_tie is False and (compared.evidence.marks & int(Mark.EXCUSED)).any():
        return None  # a near tie in a router can move the logits far
    settings = [
        {k: v for k, v in run.environment.items() if k.startswith("generation.")}
        for run, _ in sides
    ]
    changed = [
        f"{key.partition('.')[2]} is {settings[1].get(key)}, and was {settings[0].get(key)}"
        for key in sorted({*settings[0], *settings[1]})
        if all(settings) and settings[0].get(key) != settings[1].get(key)
    ]
    cause = "; ".join(changed) or "compare the generation settings and the sampler"
    return f"the greedy output changed at position {split.position} with no near tie: {cause}"


def _same_settings(alignment: Alignment) -> bool:
    """And they include a penalty."""
    runs = (alignment.baseline, alignment.candidate)
    ours, theirs = (
        {k: v for k, v in run.environment.items() if k.startswith("generation.")} for run in runs
    )
    neutral = (
        ("repetition_penalty", 1),
        ("presence_penalty", 0),
        ("frequency_penalty", 0),
        ("no_repeat_ngram_size", 0),
    )
    return ours == theirs and any(ours.get(f"generation.{key}", off) != off for key, off in neutral)


def _is_greedy(run: RunIndex, occurrences: Occurrences) -> bool:
    """By its settings or, failing those, by the tokens that it went on with."""
    if (samples := run.environment.get("generation.do_sample")) is not None:
        return not samples and run.environment.get("generation.num_beams", 1) == 1
    if (temperature := run.environment.get("generation.temperature")) is not None:
        return temperature == 0 or run.environment.get("generation.top_k") == 1
    firsts = (copies[0] for copies in occurrences.by_prefix.values())
    sampled = (each for each in firsts if each.token["flags"] & int(TokenFlag.DECODE))
    took_the_top = []
    for each in islice(sampled, _GREEDY_STEPS):
        stem = int(each.token["previous"]) ^ each.prefix_hash ^ int(each.token["name"])
        if logits := _logits(run, occurrences.by_prefix.get(stem, [])):
            took_the_top.append(logits.get(int(each.token["id"])) == max(logits.values()))
    return len(took_the_top) >= _GREEDY_STEPS // 2 and all(took_the_top)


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
