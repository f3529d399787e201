"""What each of the candidate's sites might be in the baseline, judging by names and widths."""

from collections.abc import Iterator
from itertools import combinations, permutations
from typing import NamedTuple

from layerdiff_analysis.align.module_names import ModuleNames
from layerdiff_analysis.read.sites import CallInfo, SiteTable, TensorSite

_MOST_PARTS = 4
_MOST_SIBLINGS = 6


class Hypothesis(NamedTuple):
    how: str  # "same", "sum", "fused", or "twin" for the same tensor at a neighbouring site
    candidate: tuple[TensorSite, ...]
    baseline: tuple[TensorSite, ...]
    certain: bool = False  # by name alone, so a poor fit is a fault and not a mismatch

    @property
    def sites(self) -> tuple[TensorSite, ...]:
        return self.candidate + self.baseline


class Hypotheses:
    def __init__(self, names: ModuleNames, baseline: SiteTable, candidate: SiteTable) -> None:
        self._baseline = baseline
        self._has_logits = any(site.spec.logits for site in candidate.sites)
        self._counterparts = {call: names.counterparts(call) for call in candidate.calls.values()}
        self._same_slots = {
            call: len(found) == 1 and _slots(call) == _slots(found[0])
            for call, found in self._counterparts.items()
        }
        self._claimed = {other for found in self._counterparts.values() for other in found}
        self._named = {
            site: self._by_name(site, found[0])
            for call, found in self._counterparts.items()
            if len(found) == 1
            for site in call.inputs + call.outputs
        }

    def of(self, site: TensorSite) -> list[Hypothesis]:
        found = self._counterparts[site.call]
        if len(found) > 1:
            return self._joined(site, tuple(found), certain=True)
        if not found:
            return list(self._unnamed(site))
        options = self._named[site]
        if not site.is_float or self._same_slots[site.call]:
            return options
        return options + list(self._regrouped(site, found[0]))

    def _by_name(self, site: TensorSite, other: CallInfo) -> list[Hypothesis]:
        ours = _alike(site, site.call)
        theirs = _alike(site, other)
        if site.main:
            # An engine's root returns hidden states. Joined, its ranks' copies may pass for logits.
            is_hidden = self._has_logits and not site.spec.logits and not site.call.parent
            listed = [s for s in theirs if s.main and not (is_hidden and s.spec.logits)]
        else:
            listed = [s for s in theirs if s.slot == site.slot and not s.slot.isdigit()]
            if not listed and (len(ours) == len(theirs) or ours[0] is site):
                listed = theirs[ours.index(site) :][:1]
        certain = self._same_slots[site.call] or _same_signature(site.call, other)
        return [Hypothesis("same", (site,), (s,), certain) for s in listed]

    def _regrouped(self, site: TensorSite, other: CallInfo) -> Iterator[Hypothesis]:
        """The same module in another engine, which cuts the work at other places."""
        ours, theirs = _alike(site, site.call), _alike(site, other)
        if site is ours[0]:
            for second in (s for s in ours[1:] if s.width == site.width):
                yield from (Hypothesis("sum", (site, second), (s,)) for s in theirs[:1])
            for pair in combinations(theirs[:3], 2):
                if pair[0].width == pair[1].width:
                    yield Hypothesis("sum", (site,), pair)
        for twin in site.twins if site.is_output else ():
            for hypothesis in self._named.get(twin, []):
                if hypothesis.certain and twin.call is not site.call:
                    yield Hypothesis("twin", (site,), hypothesis.baseline)

    def _unnamed(self, site: TensorSite) -> Iterator[Hypothesis]:
        call = site.call
        if any(s.spec.logits for s in call.outputs):
            for head in self._baseline.calls.values():
                if head not in self._claimed and any(s.spec.logits for s in head.outputs):
                    yield from (o._replace(certain=site.main) for o in self._by_name(site, head))
        parents = self._counterparts[call.parent] if call.parent else []
        if call.parent is None or len(parents) != 1:
            return
        theirs = [c for c in parents[0].children if c not in self._claimed and _main(c)]
        ours = [c for c in call.parent.children if not self._counterparts[c] and _main(c)]
        theirs, ours = theirs[:_MOST_SIBLINGS], ours[:_MOST_SIBLINGS]
        for count in range(1, _MOST_PARTS + 1):
            for parts in permutations(theirs, count):
                if _share_an_input(parts) and _arguments(parts[0]) == _arguments(call):
                    yield from self._joined(site, parts, certain=False)
            for parts in permutations(ours, count) if count > 1 and site.main else ():
                if call in parts and _share_an_input(parts):
                    mains = tuple(s for part in parts for s in _main(part))
                    yield from (Hypothesis("fused", mains, tuple(_main(c))) for c in theirs)

    def _joined(
        self, site: TensorSite, parts: tuple[CallInfo, ...], certain: bool
    ) -> list[Hypothesis]:
        if site.main:
            mains = tuple(s for part in parts for s in _main(part))
            return [Hypothesis("fused" if len(parts) > 1 else "same", (site,), mains, certain)]
        if site.is_output or (len(parts) > 1 and not certain):
            return []
        return [hypothesis._replace(certain=False) for hypothesis in self._by_name(site, parts[0])]


def _main(call: CallInfo) -> list[TensorSite]:
    return [site for site in call.outputs if site.main and site.is_float][:1]


def _alike(site: TensorSite, call: CallInfo) -> list[TensorSite]:
    sites = call.outputs if site.is_output else call.inputs
    return [other for other in sites if other.is_float == site.is_float]


def _share_an_input(calls: tuple[CallInfo, ...]) -> bool:
    firsts = [call.inputs[0] for call in calls if call.inputs]
    return all(site in firsts[0].twins for site in firsts)


def _same_signature(ours: CallInfo, theirs: CallInfo) -> bool:
    """Whether two calls of one name do the same job, as far as their tensors tell."""
    if _slots(ours) == _slots(theirs):
        return True
    if not ours.inputs or not theirs.inputs:  # an import with outputs only
        return _pairs(ours.outputs) == _pairs(theirs.outputs)
    if ours.children and theirs.children and _arguments(ours) != _arguments(theirs):
        return False  # another engine may carry the residual stream past the block
    if _pairs(ours.inputs) != _pairs(theirs.inputs):
        return False
    if _pairs(ours.outputs) != _pairs(theirs.outputs):
        return False
    # An activation that includes its product halves the width, where a plain one keeps it.
    return ours.cls == theirs.cls or {_widening(ours), _widening(theirs)} != {0.5, 1.0}


def _slots(call: CallInfo) -> set[tuple[bool, str, int]]:
    return {(s.is_output, s.slot, s.width) for s in call.inputs + call.outputs if s.is_float}


def _arguments(call: CallInfo) -> list[int]:
    return sorted(site.width for site in call.inputs if site.is_float)


def _pairs(sites: list[TensorSite]) -> bool:
    """Whether the first tensor comes with another of its width, as a residual stream does."""
    floats = [site for site in sites if site.is_float]
    return any(s.width == floats[0].width and s not in floats[0].twins for s in floats[1:])


def _widening(call: CallInfo) -> float:
    floats = [site for site in call.inputs if site.is_float]
    return _main(call)[0].width / floats[0].width if floats and _main(call) else 0.0
