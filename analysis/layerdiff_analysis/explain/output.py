"""The effect on the model's output."""

import math
from collections.abc import Sequence

import numpy as np

from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.measure.next_tokens import NextTokens, pair_next_tokens
from layerdiff_analysis.verdict.logprobs import is_unmoved
from layerdiff_core.models.report import OutputEffect, Precision


def next_tokens_of(compared: Compared) -> NextTokens:
    """Of the model whose logits were compared or, with none, of the last one that was."""
    alignment, roots = compared.alignment, compared.totals.output_roots
    if not compared.totals.output_module:
        nodes = [node for node in alignment.nodes if node.site.call.key.root]
        for node in nodes[-1:]:
            roots = node.match.hypothesis.baseline[0].call.key.root, node.site.call.key.root
    return pair_next_tokens(alignment.baseline, alignment.candidate, roots)


def output_effect(compared: Compared, scored: NextTokens) -> OutputEffect | None:
    if (effect := compared.totals.output_effect()) is None:
        return None
    precision: Precision = "estimate" if scored.unknown else "exact"
    marks = dict.fromkeys(("logprob_diff", "perplexity", "sequence_ratio"), precision)
    if thinned := _positions_without_logits(compared, scored):
        marks |= dict.fromkeys(effect.precision, "estimate")
    update = {"precision": effect.precision | marks, "tokens_thinned": thinned}
    return effect.model_copy(update=scored.figures() | update)


def _positions_without_logits(compared: Compared, scored: NextTokens) -> int:
    """Positions at which both runs computed logits, and the rows were not compared."""
    entries = compared.tokens.entries
    without = ~np.isin(scored.pairs["previous"], entries["name"][~np.isnan(entries["logit_error"])])
    thinned = max(compared.alignment.baseline.thinned, compared.alignment.candidate.thinned)
    if not len(scored.pairs):
        return thinned
    # Equal rows and equal log-probabilities throughout leave no room for other logits.
    if compared.totals.all_identical and not scored.unknown and is_unmoved(scored).all():
        return 0
    return int(without.sum()) + scored.unknown * bool(thinned)


def pooled(effects: Sequence[OutputEffect]) -> OutputEffect:
    """The effect over all the tokens of several comparisons. It lists no sequences."""
    fields: dict[str, object] = {"module": effects[0].module}
    for name in ("tokens", "tokens_thinned", "logprob_tokens", "logprob_tokens_unknown"):
        fields[name] = sum(getattr(each, name) for each in effects)
    for name in ("kl_mean", "kl_mean_upper", "js_mean", "top1_agreement", "topk_overlap"):
        fields[name] = _mean([(getattr(each, name), each.tokens) for each in effects])
    peaks = [each.kl_max for each in effects if each.kl_max is not None]
    fields["kl_max"] = max(peaks) if len(peaks) == len(effects) else None
    fields["precision"] = effects[0].precision | {
        name: mark for each in effects for name, mark in each.precision.items() if mark != "exact"
    }
    scored = [(e, e.logprob_tokens - e.logprob_tokens_unknown) for e in effects if e.sequence_count]
    if scored:
        fields["sequence_count"] = sum(each.sequence_count for each, _ in scored)
        fields["logprob_diff_mean"] = _mean([(each.logprob_diff_mean, n) for each, n in scored])
        fields["sequence_ratio_min"] = min(each.sequence_ratio_min or 0.0 for each, _ in scored)
        for name in ("logprob_diff_max", "sequence_ratio_max"):
            values = [getattr(each, name) for each, _ in scored]
            fields[name] = None if None in values else max(values)
        for name in ("perplexity_baseline", "perplexity_candidate"):
            log = _mean([(math.log(getattr(each, name) or math.inf), n) for each, n in scored])
            fields[name] = None if log is None else math.exp(log)
    return OutputEffect.model_validate(fields)


def _mean(parts: list[tuple[float | None, int]]) -> float | None:
    """Weighted by the counts. A part with no finite value leaves the mean without one."""
    total = sum((math.inf if value is None else value) * count for value, count in parts)
    return total / sum(count for _, count in parts) if math.isfinite(total) else None
