"""Whether enough was compared for finding no fault to mean something."""

import re
from collections.abc import Iterator

import numpy as np

from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.align.own_weights import by_module
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.measure.next_tokens import NextTokens
from layerdiff_analysis.measure.weights import WeightPair
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.sites import CallInfo, TensorSite
from layerdiff_analysis.verdict.decision import doubt, no_data
from layerdiff_analysis.verdict.requests import NOT_CAUSAL, Requests
from layerdiff_core.models.report import Coverage
from layerdiff_core.models.verdict import Reason
from layerdiff_core.render.numbers import counted

# The least distinct tokens of text. Unrelated prompts share a first token and a short header.
_OF_A_PREFIX, _OF_A_REQUEST, _OF_EQUAL_RUNS = 8, 4, 2


def too_few_tokens(compared: Compared, requests: Requests, scored: NextTokens) -> Reason | None:
    """Tokens count if their rows were compared, or their log-probabilities."""
    entries = compared.tokens.entries
    is_audit = compared.alignment.baseline is compared.alignment.candidate
    if not is_audit and not requests.shares_one():
        longest = requests.longest_shared()
        start = "the first" if longest == 1 else f"the first {longest}"
        return no_data(
            "no_shared_request",
            f"The runs share no request: their prompts have no shared tokens but {start}, and "
            f"part at position {longest}. Send both the same input.",
        )
    if (entries["flags"] & NOT_CAUSAL).any():  # each such row stands for a whole sample
        return None
    names = np.union1d(entries["name"], scored.pairs["name"])
    depth = max(entries["position"].max(initial=-1), scored.pairs["position"].max(initial=-1)) + 1
    if (shown := min(len(names), depth)) >= _OF_A_PREFIX:
        return None
    whole = int(np.isin(requests.ends, names).sum())
    if (whole or not is_audit) and (shown >= _OF_A_REQUEST or whole >= _OF_A_PREFIX):
        return None
    if not is_audit and requests.are_equal and len(names) >= _OF_EQUAL_RUNS:
        return None
    advice = "Send both runs a longer request."
    if is_audit:
        advice = "Send some requests again, or check them with `--reference`."
    return no_data(
        "too_few_tokens",
        f"Only {counted(len(names), 'token')} at the start of a request could be compared, which "
        f"shows too little. {advice}",
        tokens=len(names),
    )


def coverage_doubts(
    compared: Compared, coverage: Coverage, weights: list[WeightPair], scored: NextTokens
) -> Iterator[Reason]:
    alignment = compared.alignment
    shares = _shares_covered(compared, coverage)
    for side, (covered, recorded) in shares.items():
        if 2 * covered < recorded:
            words = f"Only {covered} of the {side}'s {recorded} recorded modules could be compared."
            yield doubt("few_modules", words, side=side)
    covered = min((count for count, recorded in shares.values() if recorded), default=0)
    described = max(len(_matrices(run)) for run in (alignment.candidate, alignment.baseline))
    if coverage.unseen and 2 * covered < described:
        words = f"The agent saw only {covered} of the model's {described} modules with matrices."
        yield doubt("few_modules_seen", words)
    if alignment.baseline is not alignment.candidate:  # copies of a prefix often have no output
        yield from _output_doubts(compared, scored)
    if not all(reached.all() for reached in compared.observer.choices.reached.values()):
        stacks = (pair for pair in weights if pair.differs and len(pair.candidate.shape) == 3)
        if stack := next(stacks, None):
            words = f"{stack.path} differs, and no token reached some of the experts."
            yield doubt("experts_unreached", f"{words} Send more text.", provisional=True)
    if any(node.match.blocks[0].statistics_only for node in alignment.nodes):
        words = "Statistics alone cannot show that two tensors are close. Import whole tensors."
        yield doubt("statistics_only", words)


def _output_doubts(compared: Compared, scored: NextTokens) -> Iterator[Reason]:
    """Each model's output must have been compared, or else the deepest tensor of both runs."""
    alignment, seen = compared.alignment, compared.tokens.sites
    pairs = dict.fromkeys(
        (node.match.hypothesis.baseline[0].call.key.root, node.site.call.key.root)
        for node in alignment.nodes
        if node.site in seen
    )
    # Bare dumps beside a model are extras, and the model's output stands for the run.
    models = [pair for pair in pairs if any(pair)] or list(pairs)

    def was_compared(sites: list[TensorSite]) -> bool:
        return any(site in seen or not seen.isdisjoint(site.twins) for site in sites)

    for ours in dict.fromkeys(root for _, root in models):
        theirs = {other for other, root in models if root == ours}
        family = {root for other, root in models if other in theirs}
        outputs = {
            "candidate": _outputs(alignment.candidate, family),
            "baseline": _outputs(alignment.baseline, theirs),
        }
        logits = {side: [s for s in sites if s.spec.logits] for side, sites in outputs.items()}
        results = ([s for s in sites if s.call.key.place == ""] for sites in outputs.values())
        if all(logits.values()):
            # Thinning can leave no row of logits, but it keeps every log-probability.
            if was_compared(logits["candidate"]) or (
                len(scored.pairs) and (alignment.baseline.thinned or alignment.candidate.thinned)
            ):
                continue
        elif any(map(was_compared, results)):
            continue
        for side, sites in outputs.items():
            deepest = [site for site in sites if site.call is sites[-1].call]
            is_against_dumps = (theirs if side == "candidate" else family) == {""}
            if is_against_dumps and sites and sites[-1].call.key.root:
                deepest += _last_layer(sites)  # a port dumps its layers by hand, and often no head
            if sites and not was_compared(deepest):
                module = sites[-1].call.label
                yield doubt(
                    "output_not_compared",
                    f"The {side}'s last recorded tensor, from {module or 'the root module'}, was "
                    "not compared, so a fault in the last layers would not show. Record the "
                    "output in both runs, or map its name with `--map`.",
                    side=side,
                    module=module,
                    provisional=True,
                )


def _last_layer(sites: list[TensorSite]) -> list[TensorSite]:
    """Those of the last numbered layer that ran."""
    layers = [re.match(r"(.*?\.)?\d+(?=\.|$)", site.call.module) for site in sites]
    last = next((layer[0] for layer in reversed(layers) if layer), None)
    return [site for site, layer in zip(sites, layers, strict=True) if layer and layer[0] == last]


def _outputs(run: RunIndex, roots: set[str]) -> list[TensorSite]:
    """The float outputs of the forward pass, in order of execution."""
    return [
        site
        for site in run.table.order
        if site.is_output and site.is_float and site.call.key.root in roots
        if site.call.key.kind != "backward"
    ]


def _shares_covered(compared: Compared, coverage: Coverage) -> dict[str, tuple[int, int]]:
    """For each side, how many of its modules were compared, and how many it recorded.

    Only modules with matrices count, if the runs have any: dropouts and containers do not.
    """
    alignment = compared.alignment
    used = [
        n.match.hypothesis
        for n in alignment.nodes
        if n.site.is_output and compared.totals.has(n.site.call.label)
    ]
    shares, paired_roots = {}, alignment.names.paired_roots
    for side, run, sites, paired in (
        ("candidate", alignment.candidate, [h.candidate for h in used], paired_roots[0]),
        ("baseline", alignment.baseline, [h.baseline for h in used], paired_roots[1]),
    ):
        # A stack of experts may see its rows in another order. Its parent then stands for it.
        matrices = _matrices(run, most_dimensions=2) or _matrices(run)
        compared_calls = {site.call for each in sites for site in each}
        seen = [
            call
            for call in run.table.calls.values()
            if (call.outputs or not (call.children or call.key.ordinal))
            and (call.key.root, call.module) in matrices
            # A draft or another model that only one run has is listed, and is no gap in this one.
            and (call.key.root in paired or not paired)
        ]
        calls = {(call.key.root, _shared(call)) for call in seen}
        covered = {(c.key.root, _shared(c)) for c in seen if _is_covered(c, compared_calls)}
        shares[side] = len(covered), len(calls)
    if any(total for _, total in shares.values()):
        return shares
    count, unmapped = coverage.modules_compared, len(coverage.modules_unmapped) // 4
    return {
        "candidate": (count, count + len(coverage.modules_candidate_only) + unmapped),
        "baseline": (count, count + len(coverage.modules_baseline_only) + unmapped),
    }


def _is_covered(call: CallInfo, compared: set[CallInfo]) -> bool:
    """Whether it was compared, or lies in a module of its own layer that was, as an adapter does.

    The whole model, or its stack of layers, stands for nothing.
    """
    layer = re.match(r"\D*\d+", call.module)
    least = len(layer[0]) if layer else 1
    around: CallInfo | None = call
    while around is not None and around not in compared:
        around = around.parent
    return around is call or (around is not None and len(around.module) >= least)


def _shared(call: CallInfo) -> str:
    """A block's experts count as one, since few tokens reach all of them."""
    layer = re.match(r"\D*\d+", call.module)
    return layer[0] + role(call.module[layer.end() :]) if layer else call.module


def _matrices(run: RunIndex, most_dimensions: int = 8) -> set[tuple[str, str]]:
    return {
        key
        for key, weights in by_module(run).items()
        if any(1 < len(weight.shape) <= most_dimensions for weight in weights)
    }
