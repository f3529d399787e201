"""The right values in the wrong place: channels, heads or rows."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from layerdiff.tools.isolation.causes.case import Case
from layerdiff_core.models.isolation import Cause

_LEAST_ROWS = 6  # fewer values match some channel's by chance
_MOST_ROWS = 48
_WIDEST = 32_768


def permuted_channels(case: Case) -> Iterator[Cause]:
    rows = torch.nonzero(case.affected)[:_MOST_ROWS, 0]
    width = case.got.shape[1]
    if width > _WIDEST:
        return
    got, expected = ((x * case.row_weights)[rows].T.float() for x in (case.got, case.expected))
    sizes = [size for size in case.head_sizes if size < width and not width % size]
    for size in sizes:
        heads = _nearest(got.reshape(width // size, -1), expected.reshape(width // size, -1))
        order = (heads[:, None] * size + torch.arange(size)).view(-1)
        yield case.cause(*_head_order(heads.tolist()), case.expected[:, order])
        if size % 2:
            continue
        halves = torch.arange(width).view(-1, 2, size // 2).transpose(1, 2).reshape(-1)
        for order in (halves, halves.argsort()):
            words = "each head's channels are in the other RoPE layout: interleaved against halves"
            yield case.cause("rope_layout", words, case.expected[:, order])
    if len(rows) >= _LEAST_ROWS:
        order = _nearest(got, expected)
        moved = order != torch.arange(width)
        if moved.any() and len(order.unique()) > 0.8 * width:
            shifts = ((order - torch.arange(width)) % width)[moved].unique()
            words = f"{int(moved.sum())} channels have changed places"
            if len(shifts) == 1:
                words = f"the channels are rotated by {min(int(shifts), width - int(shifts))}"
            yield case.cause("permuted_channels", words, case.expected[:, order])


def moved_rows(case: Case) -> Iterator[Cause]:
    order = _nearest(case.got.float(), case.expected.float())
    tokens, rows = case.tokens, torch.nonzero(case.affected)[:, 0].tolist()
    previous = dict(zip(tokens["name"].tolist(), tokens["previous"].tolist(), strict=True))

    def shift(row: int) -> int | None:
        """None where the row that it holds is of another sequence."""
        own, held = tokens[row], tokens[int(order[row])]
        earlier, later = sorted((own, held), key=lambda token: token["position"])
        name = int(later["name"])
        for _ in range(later["position"] - earlier["position"]):
            name = previous.get(name, 0)
        return int(held["position"] - own["position"]) if name == earlier["name"] else None

    (usual, count), *_ = Counter(map(shift, rows)).most_common(1)
    guess = case.expected[order]
    # The first row has none before it, so it may hold anything.
    ends = [row for row in rows if shift(row) != usual]
    if usual is not None and len(ends) <= len(rows) // 8:
        guess[ends] = case.got[ends]
    if usual is None:
        yield case.cause("rows_of_another_request", "rows are taken from another request", guess)
    elif usual and count >= 0.7 * len(rows):
        words = f"rows are shifted: each holds that of position {usual:+d}"
        yield case.cause("shifted_rows", words, guess)


def _nearest(points: Tensor, others: Tensor) -> Tensor:
    """For each, the nearest of the others, and itself if that is as near."""
    found = []
    for start in range(0, len(points), 1024):
        distances = torch.cdist(points[start : start + 1024], others)
        own = torch.arange(start, start + len(distances))
        least, places = distances.min(dim=1)
        found.append(places.where(least < distances[own - start, own] / 2, own))
    return torch.cat(found)


def _head_order(heads: list[int]) -> tuple[str, str]:
    count = len(heads)
    for groups in (n for n in range(2, count) if not count % n):
        if heads == torch.arange(count).view(groups, -1).T.reshape(-1).tolist():
            return "gqa_order", "the heads are in the other GQA order: tiled against repeated"
    more = ", …" * (count > 12)
    return "permuted_heads", f"the heads are in the order {', '.join(map(str, heads[:12]))}{more}"
