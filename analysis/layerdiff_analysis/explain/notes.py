"""What a reader should know beside the verdict."""

from collections.abc import Sequence

import numpy as np

from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.blame.attribute.suspects import Blame
from layerdiff_analysis.blame.evidence import Mark
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.medians import finite_median
from layerdiff_core.models.report import Coverage, Culprit
from layerdiff_core.render.numbers import counted, error_percent

_NOTABLE_ERROR = 0.05
_LISTED = 8


def notes_on(
    compared: Compared, culprits: list[Culprit], blame: Blame, coverage: Coverage
) -> list[str]:
    evidence, notes = compared.evidence, []
    if compared.alignment.candidate_occurrences.paired_in_order and compared.totals.tokens:
        notes.append("No input is close to one of the baseline's, so samples were paired in order.")
    if not evidence.token_pairs["fair"].all():
        notes.append(
            f"Culprits, their counts and the medians come from {len(evidence.token_pairs)} tokens: "
            "a fair sample and the most suspicious of all. Other metrics cover every token."
        )
    nodes = compared.alignment.nodes
    first = next((n for n in nodes if evidence.has(Mark.REPLICAS_DIFFER, n.site.id).any()), None)
    if first and not culprits:
        notes.append(
            f"Replicas disagree across ranks from {first.site.call.label or 'the root'} on, "
            "though by no more than rounding."
        )
    if not culprits and (sharpest := _sharpest_attention(compared)):
        notes.append(
            f"The attention scores in {sharpest[1]} are so large that rounding alone explains its "
            f"error of about {error_percent(sharpest[0])}. A fault there could hide: try float32."
        )
    flips = sum(int((evidence.own[node.site.id] > 0).sum()) for node in nodes if node.is_choice)
    if flips and not culprits:
        notes.append(f"Near ties explain the choices of experts that differ: {flips:,}.")
    if blame.offsetting:
        example = min(call.label for call in blame.offsetting)
        notes.append(
            f"Parts of {counted(len(blame.offsetting), 'module')}, such as {example}, differ but "
            "offset each other, so only the results were judged."
        )
    if blame.is_loop:
        notes.append(
            "The model's output feeds its later steps, so the first steps that differ were judged."
        )
    return [*notes, *_unreached(compared), *_one_sided(coverage), *_changed_weights(compared)]


def _unreached(compared: Compared) -> list[str]:
    reached = compared.observer.choices.reached
    missed = {
        site: np.flatnonzero(~flags).tolist() for site, flags in reached.items() if not flags.all()
    }
    if not missed:
        return []
    listed = "; ".join(
        f"{_first_few(experts)} of {site.call.label}" for site, experts in list(missed.items())[:3]
    )
    total = sum(map(len, reached.values()))
    return [
        f"No compared token reached {sum(map(len, missed.values())):,} of {total:,} experts, so "
        f"those were not tested: {listed}{'; and others' * (len(missed) > 3)}."
    ]


def _first_few(items: Sequence[object]) -> str:
    more = f", and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more


def _one_sided(coverage: Coverage) -> list[str]:
    notes = []
    for side, modules in (
        ("baseline", coverage.modules_baseline_only),
        ("candidate", coverage.modules_candidate_only),
    ):
        if roles := list(dict.fromkeys(role(module) or "the root" for module in modules)):
            shown = [m or "the root" for m in modules] if len(modules) <= _LISTED else roles
            notes.append(f"Only the {side} recorded these modules: {_first_few(shown)}.")
    return notes


def _changed_weights(compared: Compared) -> list[str]:
    runs = (("baseline", compared.alignment.baseline), ("candidate", compared.alignment.candidate))
    return [
        f"In the {side}, {len(paths):,} of the weights and buffers changed during the run, "
        f"such as {next(iter(paths))} by step {next(iter(paths.values()))}."
        for side, run in runs
        for paths in run.changed_weights.values()
    ]


def _sharpest_attention(compared: Compared) -> tuple[float, str] | None:
    """The largest error that was put down to large scores, and its module."""
    evidence, found = compared.evidence, []
    for node in compared.alignment.nodes:
        if node.owner and evidence.has(Mark.SHARP, node.site.id).any():
            error = finite_median(evidence.own[node.site.id]) or 0.0
            handed = [finite_median(evidence.error[n.site.id]) or 0.0 for n in node.sources]
            if error > max(_NOTABLE_ERROR, 3 * max(handed, default=0)):
                found.append((error, node.owner.label))
    return max(found, default=None)
