"""Attention computed anew from the baseline's queries, keys and values, with one thing changed."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor

from layerdiff.isolation.causes.case import Case
from layerdiff_core.isolation import Cause

_MOST_ROWS = 512
_MOST_PARTS = 5
_THETAS = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6)
_WINDOWS = (2, 4, 8, 16, 32, 64, 128)


class _Recipe(NamedTuple):
    layout: str = "halves"  # of RoPE: or "interleaved", "mixed" or "none"
    tiled: bool = False  # GQA's key heads go 0 1 0 1, and not 0 0 1 1
    scale: float = 1.0  # over 1 / √d
    causal: bool = True
    window: int = 0
    theta: float = 0.0  # in place of the recorded angles
    key_shift: int = 0  # in position


class _Attention:
    def __init__(self, case: Case, parts: tuple[Tensor, ...], size: int, visible: Tensor) -> None:
        self._q, self._k, self._v = (
            p.float().view(len(p), -1, size).transpose(0, 1) for p in parts
        )
        self._case, self._size, self._visible = case, size, visible
        self._positions = torch.from_numpy(case.tokens["position"].astype("float32"))
        tables = [s.rows for s in case.sources if s.is_input and 1 < s.rows.shape[1] <= size]
        self._angles = self._from_theta(case.theta, size)
        if len(tables) == 2 and tables[0].shape == tables[1].shape:
            self._angles = torch.atan2(tables[1], tables[0]).float()[:, : tables[0].shape[1] // 2]

    def __call__(self, recipe: _Recipe) -> Tensor:
        angles = self._angles
        if recipe.theta:
            angles = self._from_theta(recipe.theta, 2 * angles.shape[1])
        step = self._from_theta(self._case.theta, 2 * angles.shape[1], torch.ones(1))
        q = _rotated(self._q, angles, recipe.layout)
        k = _rotated(self._k, angles + recipe.key_shift * step, recipe.layout)
        times = len(q) // len(k)
        k, v = (
            x.repeat(times, 1, 1) if recipe.tiled else x.repeat_interleave(times, 0)
            for x in (k, self._v)
        )
        visible = self._visible if recipe.causal else self._visible | self._visible.T
        if recipe.window:
            visible = visible & (self._positions[:, None] - self._positions < recipe.window)
        scores = (q @ k.transpose(1, 2) * recipe.scale / self._size**0.5).masked_fill(
            ~visible, -torch.inf
        )
        return torch.matmul(scores.softmax(-1), v).transpose(0, 1).flatten(1).double()

    def _from_theta(self, theta: float, size: int, positions: Tensor | None = None) -> Tensor:
        rates = theta ** -(torch.arange(0, size - 1, 2) / size)
        return (self._positions if positions is None else positions)[:, None] * rates


def other_attention(case: Case) -> Iterator[Cause]:
    if len(case.tokens) > _MOST_ROWS or (found := _baseline_recipe(case)) is None:
        return
    attention, right = found
    exact = attention(right)

    def tried(pattern: str, words: str, **changes: object) -> Cause:
        wrong = attention(right._replace(**changes))  # type: ignore[arg-type]
        return case.cause(pattern, words, case.changed(exact, wrong))

    for layout in ("halves", "interleaved", "mixed"):
        words = f"RoPE is in the other layout: {layout}, where the baseline has {right.layout}"
        yield tried(
            "rope_layout", words.replace("mixed", "pairs interleaved but angles not"), layout=layout
        )
    yield tried("rope_missing", "RoPE is not applied", layout="none")
    yield tried(
        "gqa_order",
        "key heads are in the other GQA order: tiled against repeated",
        tiled=not right.tiled,
    )
    yield tried("causal_mask", "the causal mask differs", causal=not right.causal)
    yield from (tried("window", f"it sees only the last {n} tokens", window=n) for n in _WINDOWS)
    yield from (tried("rope_theta", f"RoPE's theta is {t:g}", theta=t) for t in _THETAS)
    for shift in (-1, 1):
        yield tried(
            "shifted_positions", f"keys' positions are shifted by {shift:+d}", key_shift=shift
        )
    scale = _best_scale(attention, right, case.got - case.expected + exact, case)
    yield tried(
        "attention_scale", f"its scores are scaled by {scale / right.scale:.3g}", scale=scale
    )


def _baseline_recipe(case: Case) -> tuple[_Attention, _Recipe] | None:
    width, visible = case.expected.shape[1], _ancestors(case)
    parts = [source.rows for source in case.sources if not source.is_input]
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
            recipes = [
                _Recipe(layout, causal=causal)
                for causal in (True, False)
                for layout in ("halves", "none", "interleaved")
            ]
            for recipe in recipes:
                if case.is_expected(attention(recipe)):
                    return attention, recipe
            for recipe in recipes[:2]:  # some models scale by their layer's number, or not at all
                recipe = recipe._replace(scale=_best_scale(attention, recipe, case.expected, case))
                if case.is_expected(attention(recipe)):
                    return attention, recipe
    return None


def _best_scale(attention: _Attention, recipe: _Recipe, target: Tensor, case: Case) -> float:
    def misfit(scale: float) -> float:
        return float(((attention(recipe._replace(scale=scale)) - target) * case.row_weights).norm())

    best = recipe.scale
    for factor in (8.0, 4.0, 2.0, 1.4, 1.2, 1.1, 1.05, 1.02, 1.01, 1.005, 1.002):
        best = min((best, best * factor, best / factor), key=misfit)
    return best


def _ancestors(case: Case) -> Tensor:
    """[rows, rows]: whether the second is the first, or comes before it in its sequence."""
    rows = {name: row for row, name in enumerate(case.tokens["name"].tolist())}
    visible = torch.eye(len(rows), dtype=torch.bool)
    for row in case.tokens["position"].argsort().tolist():
        if (before := rows.get(int(case.tokens["previous"][row]))) is not None:
            visible[row] |= visible[before]
    return visible


def _rotated(x: Tensor, angles: Tensor, layout: str) -> Tensor:
    if layout == "none":
        return x
    count = angles.shape[1]
    own, rest = x[..., : 2 * count], x[..., 2 * count :]
    if layout == "halves":
        turned = torch.cat([-own[..., count:], own[..., :count]], -1)
    else:
        turned = torch.stack([-own[..., 1::2], own[..., ::2]], -1).flatten(-2)
    spread = angles.repeat_interleave(2, 1) if layout == "interleaved" else angles.repeat(1, 2)
    return torch.cat([own * spread.cos() + turned * spread.sin(), rest], -1)
