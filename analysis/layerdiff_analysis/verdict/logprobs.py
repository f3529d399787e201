"""Judges the log-probability of every token, including those whose rows were thinned away."""

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.blame.observe.choices import chooses
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.measure.next_tokens import NextTokens
from layerdiff_analysis.medians import finite_median
from layerdiff_analysis.verdict.decision import agrees, doubt, fault
from layerdiff_core.models.verdict import Reason
from layerdiff_core.numerics.rounding import FLOAT32_ROUNDOFF
from layerdiff_core.render.numbers import counted

# In units of the error of one logit: how far one healthy token's log p moves, and their mean.
_ONE_TOKEN, _MEAN = 12.0, 3.0
_LEAST_FOR_MEAN = 16
_ROUNDINGS = 3.0  # in a logit, where no measured error is larger
_FLIP = 0.05  # of the logits' size: the error after a flip, if no compared token shows more
_FINE = 1e-4  # with a finer roundoff than this, routers hardly ever flip
_SOFTMAX_ROUNDING = 1e-5  # two float32 softmaxes of equal logits differ by less, relatively
_LOGITS_OVER_LOGPROBS = 3.0  # the size of logits over the spread of log p, where they are unknown


def is_unmoved(scored: NextTokens) -> NDArray[np.bool_]:
    """For each token, whether its log p is what equal logits would give."""
    size = 1 + np.minimum(np.abs(scored.pairs["baseline"]), 100)
    return np.asarray(np.abs(scored.gaps) <= _SOFTMAX_ROUNDING * size)


def logprob_reason(compared: Compared, scored: NextTokens) -> Reason | None:
    """None if no log p moved. The compared rows show how much noise the logits hold."""
    if is_unmoved(scored).all():
        return None
    gaps, step = np.abs(scored.gaps), max(node.unit_roundoff for node in compared.alignment.nodes)
    has_logits = np.isfinite(compared.tokens.entries["logit_error"]).any()
    # Where all rows up to the logits are bit-identical, the dtype's rounding excuses nothing.
    is_exact = compared.totals.all_identical and has_logits
    excess = excess_of(compared, scored, FLOAT32_ROUNDOFF if is_exact else step)
    worst = int(excess.argmax())
    position, largest = int(scored.pairs["position"][worst]), float(gaps[worst])
    if excess[worst] <= 1:
        scope = counted(len(gaps), "token")
        words = f"The log-probabilities of {scope} moved by at most {gaps.max():.2g}."
        return agrees("logprobs_agree", words, tokens=len(gaps))
    is_certain = is_exact and not _routes(compared) and excess_of(compared, scored, step).max() > 1
    return (fault if is_certain else doubt)(
        "logprobs_moved",
        f"The log-probability of the token at position {position} moved by {largest:.2g}, which is "
        "more than the noise in the compared rows explains. To name the module, record all "
        "modules for every token in both runs, with no thinning.",
        position=position,
        moved=largest,
        request=scored.requests[scored.request_of[worst]],
    )


def excess_of(compared: Compared, scored: NextTokens, step: float) -> NDArray[np.float64]:
    """Each token's move over the most that noise explains, at this unit roundoff."""
    entries, before = compared.tokens.entries, scored.pairs["previous"]
    entries = entries[np.isfinite(entries["logit_error"])]
    own = np.full(len(before), np.nan)  # the error of the logits that gave each log p
    if len(entries):
        size = float(np.median(entries["logit_size"]))
        usual = float(np.quantile(entries["logit_error"], 0.9, method="higher"))
        entries = entries[np.lexsort((entries["logit_error"], entries["name"]))]
        largest = entries[np.searchsorted(entries["name"], before, side="right") - 1]
        own = np.where(largest["name"] == before, largest["logit_error"], np.nan)
    else:
        spread = float(np.maximum(scored.pairs["baseline"], -100).std())
        size, seen = max(_LOGITS_OVER_LOGPROBS * spread, 1.0), compared.tokens.sites
        last = [node for node in compared.alignment.nodes if node.site in seen][-1]
        usual = size * (finite_median(compared.evidence.error[last.site.id]) or 0)
    noise = np.fmax(own, max(usual, _ROUNDINGS * step * size))
    gaps = np.where(is_unmoved(scored), 0, np.abs(scored.gaps))
    mean_excess = float((gaps / noise).mean()) / _MEAN
    if _routes(compared) and not compared.totals.all_identical:
        # A router may have sent a token with no rows elsewhere, as it did compared ones.
        flip = max(float(entries["logit_error"].max(initial=0)), _FLIP * size * (step > _FINE))
        noise = np.where(np.isnan(own), np.maximum(noise, flip), noise)
        mean_excess = float(np.median(gaps / max(usual, _ROUNDINGS * step * size))) / _MEAN
    excess = np.asarray(gaps / noise / _ONE_TOKEN)
    if len(gaps) >= _LEAST_FOR_MEAN and mean_excess > 1:
        excess[excess.argmax()] = max(excess.max(), mean_excess)
    return excess


def _routes(compared: Compared) -> bool:
    """Whether the model has experts. Any narrow row can look like a router's scores."""
    nodes = compared.alignment.nodes
    return any(node.code_kind == "experts" or (node.is_choice and chooses(node)) for node in nodes)
