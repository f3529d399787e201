"""Gathers what is known of a culprit's tensors, and names the cause by the shape of its error."""

import re
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from layerdiff.tools.isolation.bank import Bank, Names
from layerdiff.tools.isolation.causes import find_causes
from layerdiff.tools.isolation.causes.case import Case, Source
from layerdiff.tools.isolation.task import STEP_PRODUCT, Graft
from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.evidence import Evidence, Mark
from layerdiff_analysis.read.sites import CallInfo
from layerdiff_core.events import Fingerprint, ModelDescription
from layerdiff_core.models.isolation import Cause
from layerdiff_core.records import TOKEN

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head", "key_value_proj_dim")
_SAME_WEIGHT = 0.02
_ADAPTER = re.compile(r"(?i)lora|adapter|base_layer")  # only words the cause, which must fit


class Diagnosis:
    def __init__(
        self,
        alignment: Alignment,
        evidence: Evidence,
        grafts: dict[str, Graft],
        banks: tuple[Bank, Bank, Bank],
    ) -> None:
        """`banks` are those of the baseline, the grafted run and the proof."""
        self._alignment, self._evidence, self._grafts = alignment, evidence, grafts
        self._baseline, self._grafted, self._proof = banks
        tokens = np.concatenate(
            [np.zeros(0, TOKEN), *(r.tokens for r in alignment.baseline.passes)]
        )
        self._tokens = tokens[np.unique(tokens["name"], return_index=True)[1]]

    def causes(self, node: MatchedTensor, reproducer: Path | None) -> list[Cause]:
        if cause := self._other_integers(node) or self._other_weights(node):
            return [cause]
        key = node.site.key
        if key not in self._grafts or not len(self._grafted.names(key)):
            return []
        # The grafted bank lacks the rows that were right, and a wrong row may copy one of those.
        names = self._baseline.names(self._grafts[key].baseline[0])
        found, expected = self._baseline.expected(self._grafts[key], names)
        names = names[found]
        is_wrong, wrong = self._grafted.rows(key, names)
        got = expected.double().clone()
        got[torch.from_numpy(is_wrong)] = wrong.double()
        case = Case(expected.double(), got, self._tokens_named(names), wrong.dtype)
        case.roundoff = node.unit_roundoff
        if not node.is_choice:
            self._add_model(case, node, reproducer)
            self._add_sources(case, node, names)
            self._add_terms(case, node, names)
        return find_causes(case)

    def _tokens_named(self, names: Names) -> Any:
        at = np.searchsorted(self._tokens["name"], names).clip(max=len(self._tokens) - 1)
        tokens = self._tokens[at]
        if (tokens["name"] != names).any():  # rows of samples, such as images
            tokens = np.zeros(len(names), TOKEN)
            tokens["name"] = names
        return tokens

    def _add_sources(self, case: Case, node: MatchedTensor, names: Names) -> None:
        for source in (n for n in node.sources if n.site.is_float):
            is_input = source.site.call is node.owner
            for site in source.match.hypothesis.baseline if is_input or source.site.main else ():
                own = _by_position(self._baseline, site.key, case) if is_input else names
                case.sources += _source(self._baseline, site.key, own, is_input)
        nodes = self._alignment.nodes
        peers = [n for n in nodes[: nodes.index(node)] if n.role == node.role]
        if peers and (graft := self._grafts.get(peers[-1].site.key)):
            has_rows, rows = self._baseline.expected(graft, names)
            case.earlier = rows.double() if has_rows.all() else None
        has_rows, rows = self._proof.rows(f"{node.site.call.module}|{STEP_PRODUCT}", names)
        if has_rows.all() and rows.shape == case.got.shape and node.from_leaf:
            case.step_product = rows.double()
        # For each token, the candidate's pass that had it and its place there.
        places = {
            name: (number, slot)
            for number, ref in reversed(list(enumerate(self._alignment.candidate.passes)))
            for slot, name in enumerate(ref.tokens["name"].tolist())
        }
        case.places = torch.tensor(
            [places.get(n, (-1 - i, 0)) for i, n in enumerate(names.tolist())]
        )

    def _add_terms(self, case: Case, node: MatchedTensor, names: Names) -> None:
        """What the module could have added up: its input, and its children's outputs."""
        if (owner := node.owner) is None:
            return
        terms: dict[str, Source] = {}
        sides = [(self._baseline, call) for call in self._alignment.names.counterparts(owner)[:1]]
        for bank, call in (*sides, (self._grafted, owner)):
            case.has_adapter |= any(_ADAPTER.search(_short(child, call)) for child in call.children)
            sites = [(site, "its input") for site in call.inputs[:1] if bank is self._baseline]
            sites += [
                (c.outputs[0], f"the output of {_short(c, call)}")
                for c in call.children
                if c.outputs
            ]
            for site, name in sites:
                is_own = bank is self._baseline or site.key not in self._grafts
                if site.is_float and site.width == case.got.shape[1] and is_own:
                    for source in _source(bank, site.key, names, not site.is_output):
                        terms.setdefault(name, source._replace(name=name))
        case.terms = [term for term in terms.values() if not torch.equal(term.rows, case.expected)]

    def _add_model(self, case: Case, node: MatchedTensor, reproducer: Path | None) -> None:
        if reproducer and node.from_leaf:
            case.weights = load_file(reproducer / "weights.safetensors")
        theirs = self._alignment.names.counterparts(node.owner)[:1] if node.owner else []
        call = theirs[0] if theirs else node.match.hypothesis.baseline[0].call
        if model := self._alignment.baseline.model(call.key.root):
            case.head_sizes, case.theta = _head_sizes(model), _theta(model)
            numbers = model.config | model.attributes.get(call.module, {})
            case.settings = {k: float(v) for k, v in numbers.items() if isinstance(v, int | float)}

    def _other_integers(self, node: MatchedTensor) -> Cause | None:
        """The module is sound, and was handed other positions or ids."""
        at = node.site.id
        errors = np.nan_to_num(self._evidence.own[at], posinf=0).astype(np.float64) ** 2
        marked = self._evidence.has(Mark.INTEGERS_DIFFER, at)
        reader = node.site.call
        # A table is not compared where positions are shifted, so its parent shows the error.
        tables = {n.site.call for n in node.sources if n.code_kind == "lookup" and n.from_leaf}
        for ids in (n.site for n in node.sources if n.is_choice and n.site.call in tables):
            if (differs := self._evidence.error[ids.id] > 0).any():
                marked, reader = marked | differs, ids.call
        if errors[marked].sum() <= 0.95 * errors.sum():
            return None
        return Cause(
            pattern="other_positions",
            description=f"{reader.label} is given other positions or ids",
            explained=float(errors[marked].sum() / errors.sum()),
        )

    def _other_weights(self, node: MatchedTensor) -> Cause | None:
        """By fingerprints: the candidate has here what the baseline has elsewhere."""
        call, names = node.site.call, self._alignment.names
        ours = self._alignment.candidate.model(call.key.root)
        if ours is None or node.owner is not call:
            return None
        own = {p: w for p, w in ours.weights.items() if p.rpartition(".")[0] == call.module}
        for root, module in names.paths(call.key.root, call.module)[:1]:
            if (theirs := self._alignment.baseline.model(root)) is None:
                return None
            for path, weight in own.items():
                name = path.rpartition(".")[2]
                distances = {p: _distance(weight, w) for p, w in theirs.weights.items()}
                right = distances.get(f"{module}.{name}", 0)
                nearest = min(distances, key=distances.__getitem__, default="")
                limit = min(_SAME_WEIGHT, right / 8)
                if not (nearest and distances[nearest] < limit < right < np.inf):
                    continue
                if _is_constant(weight):  # ones or zeros are many modules' weights
                    continue
                back, other = ours.weights.get(nearest), nearest.rpartition(".")[0]
                pattern, words = "weights_of_another_module", f"its {name} is the one of {other}"
                if back and _distance(back, theirs.weights[f"{module}.{name}"]) < right / 8:
                    pattern, words = "swapped_weights", f"its {name} is swapped with {other}"
                elif node.site.spec.logits:
                    pattern = "tied_head"
                    words = f"its {name} is tied to {other}, unlike the baseline's"
                explained = 1 - (distances[nearest] / right) ** 2
                return Cause(pattern=pattern, description=words, explained=explained)
        return None


def _source(bank: Bank, key: str, names: Names, is_input: bool) -> list[Source]:
    """Empty unless the bank has every row."""
    has_rows, rows = bank.rows(key, names)
    return [Source(rows.double(), is_input)] if has_rows.all() else []


def _by_position(bank: Bank, key: str, case: Case) -> Names:
    """Where a batch shares a table, such as RoPE's, a token reads the row of its position."""
    names, positions = case.tokens["name"], case.tokens["position"].tolist()
    has_row = bank.rows(key, names)[0]
    if has_row.all() or not has_row.any() or bank.width(key) > max(case.head_sizes, default=0):
        return np.asarray(names)
    known = dict(zip(compress(positions, has_row), names[has_row].tolist(), strict=True))
    return np.where(has_row, names, np.array([known.get(at, 0) for at in positions], np.uint64))


def _short(child: CallInfo, parent: CallInfo) -> str:
    return child.module.removeprefix(f"{parent.module}.")


def _is_constant(weight: Fingerprint) -> bool:
    size = float(np.prod(weight.shape))
    return bool(np.isclose(abs(sum(weight.buckets)) / size**0.5, weight.norm, rtol=1e-5))


def _distance(ours: Fingerprint, theirs: Fingerprint) -> float:
    if ours.shape != theirs.shape or len(ours.buckets) != len(theirs.buckets):
        return np.inf
    return float(np.linalg.norm(np.subtract(ours.buckets, theirs.buckets))) / (theirs.norm or 1)


def _head_sizes(model: ModelDescription) -> list[int]:
    places: list[dict[str, Any]] = [*model.attributes.values(), model.config]
    sizes = {place.get(name) for place in places for name in _HEAD_SIZES if name in place}
    return sorted(size for size in sizes if type(size) is int and size > 1) or [128, 64, 32, 16]


def _theta(model: ModelDescription) -> float:
    parameters = model.config.get("rope_parameters")
    theta = (parameters if isinstance(parameters, dict) else model.config).get("rope_theta")
    return float(theta) if isinstance(theta, (int, float)) else Case.theta
