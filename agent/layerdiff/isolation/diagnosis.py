"""Gathers what is known of a culprit, and names its cause."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from layerdiff.isolation.bank import Bank
from layerdiff.isolation.causes import find_causes
from layerdiff.isolation.causes.case import Case, Source
from layerdiff.isolation.task import Graft
from layerdiff_core.events import Fingerprint, ModelDescription
from layerdiff_core.isolation import Cause
from layerdiff_core.records import TOKEN
from layerdiff_server.analysis.align.alignment import Alignment
from layerdiff_server.analysis.align.graph import MatchedTensor

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head", "key_value_proj_dim")
_SAME_WEIGHT = 0.02


class Diagnosis:
    def __init__(
        self, alignment: Alignment, grafts: dict[str, Graft], baseline: Bank, grafted: Bank
    ) -> None:
        self._alignment, self._grafts = alignment, grafts
        self._baseline, self._grafted = baseline, grafted
        tokens = np.concatenate(
            [np.zeros(0, TOKEN), *(r.tokens for r in alignment.baseline.passes)]
        )
        self._tokens = tokens[np.unique(tokens["name"], return_index=True)[1]]

    def causes(self, node: MatchedTensor, reproducer: Path | None) -> list[Cause]:
        if cause := self._other_weights(node):
            return [cause]
        key = node.site.key
        if node.is_choice or key not in self._grafts or not len(self._grafted.names(key)):
            return []
        # Rows that were right are not in the grafted bank, and a wrong row may be one of them.
        names = self._baseline.names(self._grafts[key].baseline[0])
        found, expected = self._baseline.expected(self._grafts[key], names)
        names = names[found]
        is_wrong, wrong = self._grafted.rows(key, names)
        got = expected.double().clone()
        got[torch.from_numpy(is_wrong)] = wrong.double()
        at = np.searchsorted(self._tokens["name"], names).clip(max=len(self._tokens) - 1)
        tokens = self._tokens[at]
        if (tokens["name"] != names).any():  # rows of samples, such as images
            tokens = np.zeros(len(names), TOKEN)
            tokens["name"] = names
        case = Case(expected.double(), got, tokens, wrong.dtype)
        for source in (n for n in node.sources if n.site.is_float):
            is_input = source.site.call is node.owner
            for site in source.match.hypothesis.baseline if is_input or source.site.main else ():
                has_rows, rows = self._baseline.rows(site.key, names)
                case.sources += [Source(rows.double(), is_input)] * bool(has_rows.all())
        nodes = self._alignment.nodes
        peers = [n for n in nodes[: nodes.index(node)] if n.role == node.role]
        if peers and (graft := self._grafts.get(peers[-1].site.key)):
            has_rows, rows = self._baseline.expected(graft, names)
            case.earlier = rows.double() if has_rows.all() else None
        if reproducer and node.from_leaf:
            case.weights = load_file(reproducer / "weights.safetensors")
        if model := self._alignment.baseline.model(node.match.hypothesis.baseline[0].call.key.root):
            case.head_sizes, case.theta = _head_sizes(model), _theta(model)
        return find_causes(case)

    def _other_weights(self, node: MatchedTensor) -> Cause | None:
        """By fingerprints: the candidate has here what the baseline has elsewhere."""
        call, names = node.site.call, self._alignment.names
        ours = self._alignment.candidate.model(call.key.root)
        if ours is None or node.owner is not call:
            return None
        own = {p: w for p, w in ours.weights.items() if p.rpartition(".")[0] == call.module}
        for root, module in names.paths(call.key.root, call.module)[:1]:
            theirs = self._alignment.baseline.model(root)
            for path, weight in own.items() if theirs else ():
                assert theirs is not None
                name = path.rpartition(".")[2]
                distances = {p: _distance(weight, w) for p, w in theirs.weights.items()}
                right, nearest = (
                    distances.get(f"{module}.{name}", 0),
                    min(distances, key=distances.__getitem__, default=""),
                )
                if nearest and distances[nearest] < min(_SAME_WEIGHT, right / 8) and right < np.inf:
                    back = ours.weights.get(nearest)
                    swapped = (
                        back and _distance(back, theirs.weights[f"{module}.{name}"]) < right / 8
                    )
                    how = "swapped with" if swapped else "the one of"
                    words = f"its {name} is {how} {nearest.rpartition('.')[0]}"
                    return Cause(
                        pattern="swapped_weights" if swapped else "weights_of_another_module",
                        description=words,
                        explained=1 - (distances[nearest] / right) ** 2,
                    )
        return None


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
