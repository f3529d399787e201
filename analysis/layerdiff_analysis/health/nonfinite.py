"""Where NaN and Inf come from, as opposed to the modules that only carry them on."""

from typing import NamedTuple

import numpy as np

from layerdiff_analysis.health.flow import Made
from layerdiff_analysis.health.masks import meaning_of
from layerdiff_analysis.health.rows import PassRows
from layerdiff_core.models.report import HealthFinding
from layerdiff_core.records import UNMAPPED, Pass, TokenFlag
from layerdiff_core.rows import Rows

_MOST_SEQUENCES = 1 << 14  # whose caches are followed


class Origin(NamedTuple):
    finding: HealthFinding
    is_made: bool  # by the finding's module. Otherwise it came from outside what was recorded
    is_thinned: bool


class Caches:
    """For each sequence, the modules that have held NaN or Inf, and so may have cached it."""

    def __init__(self, has_unseen_nonfinite: bool) -> None:
        self._by_last_token: dict[int, frozenset[str]] = {}
        # What a sequence may have cached if its earlier passes were not seen. None is any module.
        self._anywhere: frozenset[str] | None = None if has_unseen_nonfinite else frozenset()

    def before(self, item: Pass) -> dict[int, frozenset[str] | None]:
        first = _real_tokens(item)[::-1]
        starts = dict(zip(first["sequence"].tolist(), first["previous"].tolist(), strict=True))
        return {
            sequence: self._by_last_token.get(previous, self._anywhere) if previous else frozenset()
            for sequence, previous in starts.items()
        }

    def note(self, item: Pass, spoiled: dict[int, set[str]]) -> None:
        tokens, before = _real_tokens(item), self.before(item)
        ends = dict(zip(tokens["sequence"].tolist(), tokens["name"].tolist(), strict=True))
        for sequence, name in ends.items():
            self._by_last_token.pop(name, None)
            if (held := before[sequence]) is not None:
                self._by_last_token[name] = held | spoiled.get(sequence, set())
        if self._anywhere is not None:
            self._anywhere = self._anywhere.union(*spoiled.values())
        if len(self._by_last_token) > 2 * _MOST_SEQUENCES:
            self._by_last_token = dict(list(self._by_last_token.items())[-_MOST_SEQUENCES:])


def find_origin(
    rows: PassRows, flow: dict[int, Made], caches: Caches, rank: int | None
) -> Origin | None:
    """The first NaN or Inf of a pass that no cache explains. It updates the caches."""
    item, spoiled = rows.item, dict[int, set[str]]()
    origin = None
    if (item.rows["nan"] | item.rows["posinf"] | item.rows["neginf"]).any():
        search = _Search(rows, flow)
        if first := search.first_uncached(caches.before(item)):
            origin = search.described(search.traced_back(first), first, rank)
        spoiled = search.modules_by_sequence()
    caches.note(item, spoiled)
    return origin


class _Search:
    def __init__(self, rows: PassRows, flow: dict[int, Made]) -> None:
        self._rows, self._flow, self._item = rows, flow, rows.item
        item, starts = rows.item, rows.item.layout.row_starts
        self._bad = (item.rows["nan"] | item.rows["posinf"]) > 0
        self._low = item.rows["neginf"] > 0  # only where it is not known to be a mask
        for tensor in flow.keys() & np.flatnonzero(rows.highest(self._low)).tolist():
            own, meaning = slice(*starts[tensor : tensor + 2]), meaning_of(flow[tensor], item, flow)
            self._low[own] &= meaning != "mask"
            self._bad[own] |= self._low[own] & (meaning == "overflow")
        self._real_bad, self._real_low = self._bad & rows.real, self._low & rows.real
        is_bad = rows.highest(self._bad) > 0
        self._spoiled = [made for tensor, made in flow.items() if is_bad[tensor]]

    def first_uncached(self, cached: dict[int, frozenset[str] | None]) -> Made | None:
        explained: set[int] = set()
        for made in self._spoiled:
            sequences = self._sequences(made)
            if explained and (made.spec.axis == UNMAPPED or sequences <= explained):
                continue
            module = (made.owner or made.seen_at).module
            held = [cached.get(sequence, frozenset()) for sequence in sequences - explained]
            if not any(modules is None or module in modules for modules in held):
                return made
            explained |= sequences
        return None

    def traced_back(self, made: Made) -> Made:
        """Follow what was harmless until now: an earlier -inf, or a NaN in padding."""
        while source := next(iter(self._causes(made)), None):
            made = source
        return made

    def described(self, made: Made, first_real: Made, rank: int | None) -> Origin:
        item, tensor = self._item, made.tensor
        flags = self._real_bad | self._real_low
        in_padding = not self._rows.of(flags, tensor).any()
        flags = self._bad if in_padding else flags
        bad, tokens = self._rows.of(flags, tensor), item.tokens[self._rows.tokens(flags, tensor)]
        own = item.rows_of(tensor)[:, bad]
        what = "NaN" if own["nan"].any() else "Inf" if own["posinf"].any() else "-Inf"
        where = f"in {int(bad.sum())} of {made.spec.rows} rows"
        reader = made.seen_at.module or "the model"
        message = f"The first {what} of the pass is here, {where}."
        if made.owner is None:
            message = (
                f"The input of {reader} already has {what}, {where}. No recorded code made it."
            )
        elif made.owner is not made.seen_at:
            message += f" It first shows in the input of {reader}."
        if in_padding:
            spreader = (first_real.owner or first_real.seen_at).module or "the root module"
            message += f" Those are padding, and {spreader} spreads it to real tokens."
        finding = HealthFinding(
            kind="nonfinite",
            severity="error",
            module=made.owner.module if made.owner else "",
            step=item.step,
            position=int(tokens["position"].min()) if len(tokens) and not in_padding else None,
            rank=rank,
            message=message,
        )
        is_thinned = bool((tokens["flags"] & int(TokenFlag.THINNED)).any())
        return Origin(finding, made.owner is not None, is_thinned)

    def modules_by_sequence(self) -> dict[int, set[str]]:
        # Equal tensors are stored once, so look at every call that holds a spoiled one.
        sequences = {made.tensor: self._sequences(made) for made in self._spoiled}
        found: dict[int, set[str]] = {}
        for call in self._item.layout.calls if sequences else ():
            held = (sequences.get(tensor, ()) for _, tensor in call.inputs + call.outputs)
            for sequence in set[int]().union(*held):
                found.setdefault(sequence, set()).add(call.module)
        return found

    def _sequences(self, made: Made) -> set[int]:
        """Those whose rows are spoiled. Rows of unknown tokens may be any sequence's."""
        tokens = self._item.tokens
        if made.spec.axis != UNMAPPED:
            tokens = tokens[self._rows.tokens(self._real_bad, made.tensor)]
        return set(tokens["sequence"].tolist())

    def _causes(self, made: Made) -> list[Made]:
        # Later arguments, and results that belong to no token, may be biases that hold a mask.
        values = made.inputs[:1] + [
            tensor for tensor in made.results if self._flow[tensor].spec.axis != UNMAPPED
        ]
        causes = [tensor for tensor in values if self._rows.of(self._real_low, tensor).any()]
        if not (made.from_leaf and len(made.seen_at.inputs) == 1 and self._is_real(made)):
            # This code may read other rows, or this tensor is itself spoiled only in padding.
            sources = made.inputs + made.results
            causes += [
                tensor
                for tensor in sources
                if self._rows.of(self._bad, tensor).any() and not self._is_real(self._flow[tensor])
            ]
        return [self._flow[tensor] for tensor in causes]

    def _is_real(self, made: Made) -> bool:
        return bool(self._rows.of(self._real_bad, made.tensor).any())


def _real_tokens(item: Pass) -> Rows:
    return np.asarray(item.tokens[(item.tokens["flags"] & int(TokenFlag.PADDING)) == 0])
