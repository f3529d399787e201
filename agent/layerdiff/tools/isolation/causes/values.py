"""Gains, offsets, and parts that are zero or stale."""

from collections.abc import Iterator

import torch
from torch import Tensor

from layerdiff.tools.isolation.causes.case import Case, listed, minimize
from layerdiff_core.models.isolation import Cause

_LEAST_ROWS = 6  # for a value to each channel, which half of them then test
_SAMPLED_ROWS = 32
_CLOSE = 0.03  # the relative error of half precision, with a margin


def missing_values(case: Case) -> Iterator[Cause]:
    zeroed = (case.got == 0) & (case.expected != 0)
    if zeroed.any():
        guess = case.expected.masked_fill(zeroed, 0)
        if (part := _part(case, zeroed, (case.got == 0))) is not None:
            yield case.cause(f"zeroed_{part[0]}", f"zeros in {part[1]}", guess)
    previous = {name: row for row, name in enumerate(case.tokens["name"].tolist())}
    before = [previous.get(name, row) for row, name in enumerate(case.tokens["previous"].tolist())]
    origins = {
        "the token before": case.expected[before],
        "the first token": case.expected[int(case.tokens["position"].argmin())].expand_as(case.got),
        "an earlier token": case.got[before].where(_moved(before), case.expected),
        "the layer before": case.earlier,
    }
    for origin, old in origins.items():
        if old is not None and old.shape == case.got.shape:
            nearer = (case.got - old).abs() * 8 <= (case.got - case.expected).abs()
            stale = nearer & (old != case.expected) & (case.got != 0)
            part = _part(case, stale, nearer | (old == case.expected)) if stale.any() else None
            if part and (part[0] != "rows" or origin != "the token before"):
                words = f"stale values in {part[1]}, left from {origin}"
                yield case.cause(f"stale_{part[0]}", words, old.where(stale, case.expected))


def gains_and_offsets(case: Case) -> Iterator[Cause]:
    """Simplest first."""
    width = case.expected.shape[1]
    sizes = [("tensor", width), *(("head", size) for size in case.head_sizes), ("channel", 1)]
    for kind, basis in (("gain", case.expected), ("offset", torch.ones_like(case.expected))):
        for unit, size in sizes:
            if unit != "tensor" and (width % size or size == width or _is_few(case, size)):
                continue
            values = _fitted(case, basis, size, case.affected)
            guess = case.expected + basis * values
            if size == 1:  # a value for each channel fits anything, so test it on other rows
                even = (case.affected.cumsum(0) % 2 == 0) & case.affected
                a, b = (_fitted(case, basis, 1, rows) for rows in (case.affected & ~even, even))
                guess = case.expected + basis * torch.where(even[:, None], a, b)
            each = values[::size]
            units = torch.nonzero(each.abs() > each.abs().max() / 5)[:, 0].tolist()
            amount = float(each[units].mean()) + (kind == "gain")
            words = f"a constant {kind} of {amount:.4g}"
            if unit != "tensor":
                is_few = 2 * len(units) <= len(each)
                words = f"a constant {kind} " + (
                    f"in {unit} {listed(units)}" if is_few else f"for each {unit}"
                )
            yield case.cause(kind if unit == "tensor" else f"{kind}_per_{unit}", words, guess)


def other_limits(case: Case) -> Iterator[Cause]:
    """A softcap or a clamp that only one side applies to its result."""
    for limited, free, words in (
        (case.expected, case.got, "the baseline's {} is not applied"),
        (case.got, case.expected, "it applies a {} that the baseline does not"),
    ):
        # A limit cannot be undone, so the first case is judged by what the limit fails to explain.
        def guess(values: Tensor, limited: Tensor = limited) -> Tensor:
            return values if limited is case.got else case.got + case.expected - values

        def misfit(cap: float, limited: Tensor = limited, free: Tensor = free) -> float:
            sample = free[:_SAMPLED_ROWS]
            return float((cap * torch.tanh(sample / cap) - limited[:_SAMPLED_ROWS]).norm())

        low, high = float(limited.min()), float(limited.max())
        if (cap := max(-low, high)) >= float(free.abs().max()) or not cap:
            continue
        cap = minimize(misfit, 2 * cap)
        for pattern, limit, values in (
            ("softcap", f"softcap of {cap:.3g}", cap * torch.tanh(free / cap)),
            ("clamp", f"clamp to [{low:.3g}, {high:.3g}]", free.clamp(low, high)),
        ):
            # Any limit removes most of a large error, so it must also give the limited values.
            if (values - limited).norm() < _CLOSE * limited.norm():
                yield case.cause(pattern, words.format(limit), guess(values))


def _is_few(case: Case, size: int) -> bool:
    return size == 1 and int(case.affected.sum()) < _LEAST_ROWS


def _moved(before: list[int]) -> Tensor:
    return (torch.tensor(before) != torch.arange(len(before)))[:, None]


def _fitted(case: Case, basis: Tensor, size: int, rows: Tensor) -> Tensor:
    """By least squares, one factor of `basis` for each group of so many channels."""
    weighed, gaps = ((x * case.row_weights)[rows] for x in (basis, case.got - case.expected))
    top, bottom = ((weighed * x).sum(0).view(-1, size).sum(1) for x in (gaps, weighed))
    return (top / bottom.clamp_min(1e-300)).repeat_interleave(size)


def _part(case: Case, hit: Tensor, fits: Tensor) -> tuple[str, str] | None:
    """The kind of region that `hit` forms, and words for it. `fits` is where it could be."""
    rows = hit.any(dim=1) & case.affected
    if not rows.any():
        return None
    columns = (fits[rows].double().mean(0) > 0.75) & hit[rows].any(dim=0)
    if (hit & columns)[rows].sum() < 0.7 * hit[rows].sum():
        return None
    numbers, width = torch.nonzero(columns)[:, 0].tolist(), len(columns)
    positions = sorted(set(case.tokens["position"][rows.numpy()].tolist()))
    if len(numbers) > 0.9 * width:
        return "rows", "every row" if rows.all() else f"the rows at position {listed(positions)}"
    if rows.sum() < 0.6 * len(rows):
        return "tile", f"a tile: channel {listed(numbers)} at position {listed(positions)}"
    for size in (size for size in case.head_sizes if not width % size):
        shares = columns.view(-1, size).double().mean(1)
        if ((shares > 0.9) | (shares == 0)).all():
            return "heads", f"head {listed(torch.nonzero(shares)[:, 0].tolist())}"
    return "channels", f"channel {listed(numbers)}"
