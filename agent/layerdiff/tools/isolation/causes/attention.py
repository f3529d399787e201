"""Attention computed anew from the baseline's queries, keys and values, with one thing changed."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerdiff.tools.isolation.causes.case import Case, minimize
from layerdiff_core.models.isolation import Cause

_MOST_ROWS = 512
_MOST_PARTS = 5
_THETAS = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6)
_WINDOWS = (2, 4, 8, 16, 32, 64, 128, 256)
_SOFTCAPS = (20.0, 30.0, 50.0)
_SINK_VALUES = 400  # that are tried for each head


class _Recipe(NamedTuple):
    layout: str = "halves"  # of RoPE: or "interleaved", "mixed" or "none"
    tiled: bool = False  # GQA's key heads go 0 1 0 1, and not 0 0 1 1
    scale: float = 1.0  # over 1 / √d
    causal: bool = True
    window: int = 0
    theta: float = 0.0  # in place of the recorded angles
    key_shift: int = 0  # in position
    softcap: float = 0.0
    sinks: bool = False  # each head has one more score, which takes a share and adds no value
    leaks: bool = False  # a token sees the requests that are packed before its own


class _Attention:
    def __init__(self, case: Case, parts: tuple[Tensor, ...], size: int, visible: Tensor) -> None:
        self._q, self._k, self._v = (
            p.float().view(len(p), -1, size).transpose(0, 1) for p in parts
        )
        self._case, self._size, self._visible = case, size, visible
        self._positions = torch.from_numpy(case.tokens["position"].astype("float32"))
        tables = [s.rows for s in case.sources if s.is_input and 1 < s.rows.shape[1] <= size]
        self._angles = self._from_theta(case.theta, size)
        self._gain: Tensor | float = 1.0  # YaRN's tables are longer than 1
        if len(tables) == 2 and tables[0].shape == tables[1].shape:
            cos, sin = (table.float() for table in tables)
            half = cos.shape[1] // 2
            if torch.equal(cos[:, :half], cos[:, half:]):
                cos, sin = cos[:, :half], sin[:, :half]
            elif torch.equal(cos[:, ::2], cos[:, 1::2]):
                cos, sin = cos[:, ::2], sin[:, ::2]
            if 2 * cos.shape[1] <= size:
                self._angles, self._gain = torch.atan2(sin, cos), torch.hypot(sin, cos).median()
        self._sinks: dict[_Recipe, Tensor] = {}

    def __call__(self, recipe: _Recipe, fitted_to: _Recipe | None = None) -> Tensor:
        """Sinks are weights that no tensor shows, so they are fitted to the baseline's result."""
        scores, values = self._scores(recipe)
        result = scores.softmax(-1) @ values
        if recipe.sinks:
            if (fitted_to := fitted_to or recipe) not in self._sinks:
                self._sinks[fitted_to] = self._fit_sinks(result, scores.logsumexp(-1))
            result = (
                result * torch.sigmoid(scores.logsumexp(-1) - self._sinks[fitted_to])[..., None]
            )
        return result.transpose(0, 1).flatten(1).double()

    def _fit_sinks(self, result: Tensor, totals: Tensor) -> Tensor:
        expected = (
            self._case.expected.float().view(result.shape[1], len(result), -1).transpose(0, 1)
        )
        tried = torch.linspace(float(totals.min()) - 12, float(totals.max()) + 6, _SINK_VALUES)
        shares = torch.sigmoid(totals[..., None] - tried)
        own, shared = ((result * other).sum(-1, keepdim=True) for other in (result, expected))
        return tried[(shares * (shares * own - 2 * shared)).sum(1).argmin(1)][:, None]

    def _scores(self, recipe: _Recipe) -> tuple[Tensor, Tensor]:
        """The masked scores and the values, for each head."""
        angles = self._angles
        if recipe.theta:
            angles = self._from_theta(recipe.theta, 2 * angles.shape[1])
        step = self._from_theta(self._case.theta, 2 * angles.shape[1], torch.ones(1))
        q = _rotated(self._q, angles, recipe.layout, self._gain)
        k = _rotated(self._k, angles + recipe.key_shift * step, recipe.layout, self._gain)
        times = len(q) // len(k)
        k, v = (
            x.repeat(times, 1, 1) if recipe.tiled else x.repeat_interleave(times, 0)
            for x in (k, self._v)
        )
        visible = self._visible if recipe.causal else self._visible | self._visible.T
        if recipe.window:
            visible = visible & (self._positions[:, None] - self._positions < recipe.window)
        if recipe.leaks and self._case.places is not None:
            number, slot = self._case.places.T
            visible = visible | ((number[:, None] == number) & (slot[:, None] >= slot))
        scores = q @ k.transpose(1, 2) * recipe.scale / self._size**0.5
        if recipe.softcap:
            scores = recipe.softcap * torch.tanh(scores / recipe.softcap)
        return scores.masked_fill(~visible, -torch.inf), v

    def _from_theta(self, theta: float, size: int, positions: Tensor | None = None) -> Tensor:
        rates = theta ** -(torch.arange(0, size - 1, 2) / size)
        return (self._positions if positions is None else positions)[:, None] * rates


def other_attention(case: Case) -> Iterator[Cause]:
    case = case.first_rows(_MOST_ROWS) if len(case.tokens) > _MOST_ROWS else case
    if torch.equal(case.got, case.expected) or (found := _baseline_recipe(case)) is None:
        return
    attention, right = found
    exact = attention(right)

    scale = _best_scale(attention, right, case.got - case.expected + exact, case)
    for pattern, words, changes in _mistakes(right, case, scale):
        wrong = attention(right._replace(**changes), right)
        yield case.cause(pattern, words, case.changed(exact, wrong))


def _mistakes(
    right: _Recipe, case: Case, scale: float
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's pattern, its words, and how it changes the recipe. `scale` is the best fit."""
    if right.sinks:
        yield "attention_sink", "the attention sinks are left out of the softmax", {"sinks": False}
    if cap := right.softcap:
        yield "softcap", f"the softcap of {cap:g} on its scores is not applied", {"softcap": 0.0}
    for cap in _SOFTCAPS:
        words = f"its scores have a softcap of {cap:g}, unlike the baseline's"
        yield "softcap", words, {"softcap": cap}
    if right.window:
        yield "window", f"the sliding window of {right.window} tokens is not applied", {"window": 0}
    words = "a token also sees the requests that are packed before its own"
    yield "requests_leak", words, {"leaks": True}
    for layout in ("halves", "interleaved", "mixed"):
        words = f"RoPE is in the other layout: {layout}, where the baseline has {right.layout}"
        words = words.replace("mixed", "pairs interleaved but angles not")
        yield "rope_layout", words, {"layout": layout}
    yield "rope_missing", "RoPE is not applied", {"layout": "none"}
    words = "key heads are in the other GQA order: tiled against repeated"
    yield "gqa_order", words, {"tiled": not right.tiled}
    yield "causal_mask", "the causal mask differs", {"causal": not right.causal}
    stated = int(right.window or case.setting("sliding_window"))
    for n in sorted({*_WINDOWS, stated - 1, stated, stated + 1} - {-1, 0, right.window}):
        than = f", where the baseline sees {right.window}" * bool(right.window)
        yield "window", f"it sees only the last {n} tokens{than}", {"window": n}
    for theta in _THETAS:
        yield "rope_theta", f"RoPE's theta is {theta:g}", {"theta": theta}
    for n in (-1, 1):
        yield "shifted_positions", f"keys' positions are shifted by {n:+d}", {"key_shift": n}
    words = f"its softmax scale is {scale / right.scale:.3g} times the baseline's"
    yield "attention_scale", words, {"scale": scale}


def _baseline_recipe(case: Case) -> tuple[_Attention, _Recipe] | None:
    width, visible = case.expected.shape[1], _ancestors(case)
    # A kernel that is a module of its own is handed the queries, keys and values.
    parts = [s.rows for s in case.sources if not s.is_input] or [s.rows for s in case.sources]
    parts = [
        piece
        for part in parts
        for piece in (part.chunk(3, 1) if part.shape[1] == 3 * width else [part])
    ]
    for triple, size in product(combinations(parts[-_MOST_PARTS:], 3), case.head_sizes):
        for q, k, v in (triple, (triple[1], triple[0], triple[2]), triple[2:] + triple[:2]):
            if q.shape[1] != width or k.shape != v.shape or k.shape[1] % size or width % k.shape[1]:
                continue
            attention = _Attention(case, (q, k, v), size, visible)
            if recipe := _fitted_recipe(case, attention, size):
                return attention, recipe
    return None


def _fitted_recipe(case: Case, attention: _Attention, size: int) -> _Recipe | None:
    """The baseline's settings suggest options, and each stays only if it improves the fit."""

    @cache
    def misfit(recipe: _Recipe) -> float:
        return float(
            ((attention(recipe) - case.expected).norm(dim=1) / sizes).square().mean().sqrt()
        )

    sizes = case.expected.norm(dim=1).clamp_min(1e-30)
    scale = case.setting("scaling", "scale") * size**0.5 or 1.0
    windows = {0, int(case.setting("sliding_window", "window_size"))}
    recipes = [
        _Recipe(layout, causal=causal, scale=factor, window=window)
        for layout, causal in product(("halves", "none", "interleaved"), (True, False))
        for factor, window in product({1.0, scale}, sorted(windows) if causal else [0])
    ]

    def best_of(recipes: list[_Recipe]) -> _Recipe:
        best = min(recipes, key=misfit)
        cap = case.setting("attn_logit_softcapping", "logits_soft_cap", "softcap")
        return min(best, best._replace(softcap=cap), key=misfit)

    best = best_of(recipes)
    if misfit(best) > case.roundoff:
        # Sinks have a free value for each head, so they must improve the fit clearly.
        with_sinks = best_of([recipe._replace(sinks=True) for recipe in recipes])
        best = with_sinks if misfit(with_sinks) < 0.7 * misfit(best) else best
    if not case.is_expected(attention(best)):  # some models scale by their layer's number
        start = best
        best = best._replace(scale=minimize(lambda n: misfit(start._replace(scale=n)), best.scale))
    return best if case.is_expected(attention(best)) else None


def _best_scale(attention: _Attention, recipe: _Recipe, target: Tensor, case: Case) -> float:
    def misfit(scale: float) -> float:
        result = attention(recipe._replace(scale=scale), recipe)
        return float(((result - target) * case.row_weights).norm())

    return minimize(misfit, recipe.scale)


def _ancestors(case: Case) -> Tensor:
    """[rows, rows]: whether the second is the first, or comes before it in its sequence."""
    rows = {name: row for row, name in enumerate(case.tokens["name"].tolist())}
    visible = torch.eye(len(rows), dtype=torch.bool)
    for row in case.tokens["position"].argsort().tolist():
        if (before := rows.get(int(case.tokens["previous"][row]))) is not None:
            visible[row] |= visible[before]
    return visible


def _rotated(x: Tensor, angles: Tensor, layout: str, gain: Tensor | float) -> Tensor:
    if layout == "none":
        return x
    count = angles.shape[1]
    own, rest = x[..., : 2 * count], x[..., 2 * count :]
    if layout == "halves":
        turned = torch.cat([-own[..., count:], own[..., :count]], -1)
    else:
        turned = torch.stack([-own[..., 1::2], own[..., ::2]], -1).flatten(-2)
    spread = angles.repeat_interleave(2, 1) if layout == "interleaved" else angles.repeat(1, 2)
    return torch.cat([gain * (own * spread.cos() + turned * spread.sin()), rest], -1)
