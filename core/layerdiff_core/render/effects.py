"""The parts of a report that are about the model's output."""

import re
from collections import Counter
from functools import partial

from layerdiff_core.models.gates import flag_of
from layerdiff_core.models.report import Condition, GateResult, OutputEffect, Report
from layerdiff_core.render.blocks import Block, Command, Item, Table
from layerdiff_core.render.numbers import (
    beside_limit,
    counted,
    layer_value,
    marked,
    percent,
    precision_of,
)

_ROLES = 5


def effect(report: Report) -> list[Block]:
    if report.output is None:
        return []
    blocks: list[Block] = list(_sentences(report.output))
    if report.noise_output:
        blocks.append(Item("The noise run", " ".join(_sentences(report.noise_output))))
    return blocks


def gates(report: Report) -> list[Block]:
    """Only the figures. The sentence on a failed or undecided gate is among the reasons."""
    rows = [
        [flag_of(each.gate), f"{each.limit:g}", each.status]
        + [gate_value(each, value) for value in (each.value, each.noise_value)]
        for each in report.gates
    ]
    header = ["gate", "limit", "result", "value", *["noise run"] * bool(report.noise_output)]
    return [Table(header, [row[: len(header)] for row in rows])] if rows else []


def gate_value(gate: GateResult, value: float | None) -> str:
    """Rounded as in the gate's sentence."""
    bound = "<=" if gate.gate.startswith("min_") else ">="
    sign = {"exact": "", "estimate": "~", "bound": bound}[gate.precision]
    return "-" if value is None else sign + beside_limit(value, gate.limit)


def conditions(report: Report) -> list[Block]:
    rows = [
        [each.name, condition_state(each), f"{each.tokens:,}", each.description]
        for each in report.conditions
    ]
    return [Table(["condition", "state", "tokens", ""], rows)] if rows else []


def condition_state(condition: Condition) -> str:
    return "failed" if condition.tokens_wrong else "met" if condition.tokens else "not reached"


def output_value(output: OutputEffect, metric: str, family: str | None = None) -> str:
    precision = output.precision.get(metric) or precision_of(family or metric, output.precision)
    return marked(metric, getattr(output, metric), precision)


def has_exact_mean_kl_only(output: OutputEffect) -> bool:
    """If so, the other divergences are left out: a bound on the largest can be below the mean."""
    return output.precision.get("kl_mean") == "exact" != precision_of("kl_max", output.precision)


def proof(report: Report) -> list[Block]:
    if (found := report.proof) is None or not report.culprits:
        return []
    name, figures = "mean KL", (found.kl_before, found.kl_after)
    if found.kl_before is None:
        name, figures = "relative error", (found.rel_l2_before, found.rel_l2_after)
    metric = "rel_l2" if found.kl_before is None else "kl"
    before, after = ("not finite" if v is None else marked(metric, v, "exact") for v in figures)
    rest = "Something is still unexplained." if found.unexplained else "That accounts for it."
    return [
        f"The output's {name} is {before}. With the culprits' tensors replaced by the "
        f"baseline's, it is {after}. {rest}"
    ]


def harm(report: Report, most: int | None) -> list[Block]:
    ranked = sorted((each for each in report.layers if each.harm), key=lambda e: -(e.harm or 0))
    if not ranked:
        return []
    roles: Counter[str] = Counter()
    for layer in ranked:
        roles[re.sub(r"(?<![^.])\d+(?![^.])", "*", layer.module)] += layer.harm or 0  # type: ignore[assignment]
    shares = (f"{name} {part / roles.total():.0%}" for name, part in roles.most_common(_ROLES))
    rows = [
        [layer.module or "(root)", layer_value(layer, "own_error"), layer_value(layer, "harm")]
        for layer in ranked[:most]
    ]
    blocks: list[Block] = [
        "The mean KL, in nats, that each module's own error causes alone. Harms do not add up.",
        Table(["module", "own error", "harm"], rows),
        f"By source: {', '.join(shares)}.",
    ]
    if advice := report.recommendation:
        blocks += [
            f"Keeping these {counted(len(advice.modules), 'module')} in high precision took the "
            f"mean KL from {advice.kl_before:.3g} to {advice.kl_after:.3g}:",
            Command([advice.rules]),
        ]
    return blocks


def _sentences(output: OutputEffect) -> list[str]:
    value = partial(output_value, output)
    others = f", max {value('kl_max')}. JS: mean {value('js_mean')}"
    # The top entries are stored as they are, so their agreement is counted and not estimated.
    sentences = [
        f"The top token agrees at {percent(output.top1_agreement)} of "
        f"{counted(output.tokens, 'position')}, and the top-k overlap is "
        f"{percent(output.topk_overlap)}.",
        f"KL in nats: mean {value('kl_mean')}{others * (not has_exact_mean_kl_only(output))}.",
    ]
    if output.perplexity_baseline and output.perplexity_candidate:
        known = output.logprob_tokens - output.logprob_tokens_unknown
        rough = "~" * bool(output.logprob_tokens_unknown)
        sentences += [
            f"For the {counted(known, 'token')} that came next, log p moved by "
            f"{value('logprob_diff_mean')} on average and {value('logprob_diff_max')} at most. "
            f"Perplexity went from {rough}{output.perplexity_baseline:.5g} to "
            f"{rough}{output.perplexity_candidate:.5g}.",
            f"Importance ratios of {counted(output.sequence_count, 'sequence')}: "
            f"{value('sequence_ratio_min', 'sequence_ratio')} to "
            f"{value('sequence_ratio_max', 'sequence_ratio')}.",
        ]
    return sentences
