"""The dataflow graph, learned from the candidate: who made each tensor, and from what."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from layerdiff_core.events import Fingerprint
from layerdiff_core.operator_classes import classify
from layerdiff_server.analysis.align.matching import Match
from layerdiff_server.analysis.align.module_names import ModuleNames
from layerdiff_server.analysis.read.run_index import RunIndex
from layerdiff_server.analysis.read.sites import CallInfo, TensorSite
from layerdiff_server.analysis.rounding import FLOAT32_EPSILON, least_roundoff, row_roundoff

# A module's own code is taken to read its inputs and this many of its children's latest tensors.
_RECENT = 16
# Integers this narrow are choices, such as experts. Wider ones are quantized activations.
DECISION_WIDTH = 64
# A dump, or an import with outputs only, hides about a block's worth of modules before it.
_HIDDEN_BEFORE_DUMP = 9
_PLAIN_DTYPES = ("float32", "float16", "bfloat16")

# Classes whose output row depends on the same input row alone. Any other may mix rows.
_LINEAR = re.compile(r"Linear|^Conv1D$|Embedding$|Dropout|Identity|LMHead|Scale$")
_ACTIVATION = re.compile(r"Activation$|[a-zA-Z]LU6?$|Tanh$|Sigmoid$|Swish$|Mish$")
_ROW_WISE = re.compile(
    r"(?<!batch)(?<!group)(?<!instance)norm|embed|activation|[a-z]lu|tanh|sigmoid|mlp|feedforward"
    r"|expert|router|moe|logits",
    re.IGNORECASE,
)


@dataclass(eq=False)
class MatchedTensor:
    """One input or output of a call that both runs recorded: a node of the graph."""

    site: TensorSite
    match: Match
    owner: CallInfo | None  # whose own code made it; None for what came from outside
    sources: list["MatchedTensor"]  # what that code could read
    unit_roundoff: float  # the relative error that rounding may add here
    roundoff_per_position: float  # angles such as rotary ones lose precision as positions grow
    uncompared_modules: int  # modules inside the owner that were not compared
    is_router: bool
    matrix_norm: float  # of its owner's weight matrices, over all ranks; 0 if unknown

    @cached_property
    def code_kind(self) -> Literal["linear", "activation", "row_wise", "mixing"]:
        """How far its owner's code can amplify error."""
        if self.owner is None or self.uncompared_modules:
            return "mixing"
        if _LINEAR.search(self.owner.cls):
            return "linear"
        if _ACTIVATION.search(self.owner.cls) and not self.owner.children:
            return "activation"
        return "row_wise" if _ROW_WISE.search(self.owner.cls) else "mixing"

    @property
    def mixes_rows(self) -> bool:
        return self.code_kind == "mixing"

    @property
    def is_decision(self) -> bool:
        return not self.site.is_float and self.site.width <= DECISION_WIDTH

    @property
    def from_leaf(self) -> bool:
        return self.site.is_output and not self.site.call.children


def build_graph(
    matches: dict[TensorSite, Match], names: ModuleNames, baseline: RunIndex, candidate: RunIndex
) -> list[MatchedTensor]:
    """The nodes in order of execution."""
    weights = _Weights(names, baseline, candidate)
    uncompared_modules = _hidden_modules(matches, candidate)
    least = max(least_roundoff(baseline.environment), least_roundoff(candidate.environment))
    given: dict[CallInfo | None, list[MatchedTensor]] = {None: []}
    made: dict[CallInfo | None, list[MatchedTensor]] = {None: []}

    def readable(call: CallInfo | None) -> list[MatchedTensor]:
        if call not in given:
            assert call is not None
            # With an input unknown, all that the caller could read stands in for it.
            known = call.inputs and all(s in matches for s in call.inputs if s.is_float)
            given[call], made[call] = [] if known else readable(call.parent), []
            if call.children and (call.parent is None or call.parent.parent is None):
                # A tower that ran earlier hands over features that belong to no token.
                given[call] += [n for n in made[None] if n.site.main][-1:]
        return given[call] + made[call][-_RECENT:]

    nodes = []
    for site in candidate.table.order:
        call, match = site.call, matches.get(site)
        readable(call.parent), readable(call)
        if match is None:
            if site.main:  # what it was made from stands in for it
                made[call.parent] += made[call]
            continue
        owner = call if site.is_output else call.parent
        sources = [n for n in readable(owner) if n.site.call is not call or site.is_output]
        if len(match.hypothesis.candidate) > 1 and match.hypothesis.how == "fused":
            owner = call.parent  # the baseline's sketch cannot be split among the parts
        unseen = (
            uncompared_modules[owner]
            if owner and owner.inputs
            else _HIDDEN_BEFORE_DUMP + uncompared_modules[owner]
        )
        if owner and owner.key.kind == "backward":  # it also reads the forward pass
            unseen += _HIDDEN_BEFORE_DUMP
        elif owner and not owner.inputs and owner.children:
            unseen = uncompared_modules[owner]
        read = [n for n in sources if not n.is_decision]
        dtypes = {s.spec.dtype for m in (match, *(n.match for n in read)) for s in _sites(m)}
        node = MatchedTensor(
            site=site,
            match=match,
            owner=owner,
            sources=sources,
            unit_roundoff=max(least, *map(row_roundoff, dtypes | weights.dtypes(owner))),
            roundoff_per_position=FLOAT32_EPSILON,
            uncompared_modules=unseen,
            is_router=site.main and _is_router(site),
            matrix_norm=weights.matrix_norm(call) if owner is call else 0.0,
        )
        if node.from_leaf and any(not s.is_float for s in call.inputs):
            table = weights.dtypes(call, vectors_only=True)
            rounded = (row_roundoff(dtype) / 2 for dtype in table if dtype != "float32")
            node.roundoff_per_position = max([FLOAT32_EPSILON, *rounded])
        nodes.append(node)
        if not site.is_output:
            given[call] = [*given[call], node]
        made[call.parent].append(node)
    return nodes


def _sites(match: Match) -> tuple[TensorSite, ...]:
    return match.hypothesis.candidate + match.hypothesis.baseline


def _is_router(site: TensorSite) -> bool:
    call = site.call
    narrows = any(other.is_float and other.width > site.width for other in call.inputs)
    return narrows and not site.spec.logits and classify(call.module, call.cls) == "A"


class _Weights:
    """Each module's own weights, on both sides."""

    def __init__(self, names: ModuleNames, baseline: RunIndex, candidate: RunIndex) -> None:
        self._names = names
        self._baseline, self._candidate = _by_module(baseline), _by_module(candidate)

    def dtypes(self, call: CallInfo | None, vectors_only: bool = False) -> set[str]:
        if call is None:
            return set()
        found = list(self._candidate.get((call.key.root, call.module), ()))
        for key in self._names.paths(call.key.root, call.module):
            found += self._baseline.get(key, ())
        # Quantized weights are a change to be found, not rounding to be allowed for.
        plain = (w for w in found if w.dtype in _PLAIN_DTYPES)
        return {w.dtype for w in plain if len(w.shape) == 1 or not vectors_only}

    def matrix_norm(self, call: CallInfo) -> float:
        own = self._candidate.get((call.key.root, call.module), ())
        return math.hypot(*(w.norm for w in own if len(w.shape) == 2 and w.dtype in _PLAIN_DTYPES))


def _by_module(run: RunIndex) -> dict[tuple[str, str], list[Fingerprint]]:
    weights: dict[tuple[str, str], list[Fingerprint]] = {}
    for model in run.models.values():
        for path, weight in model.weights.items():
            key = model.root, path.rpartition(".")[0]
            weights.setdefault(key, []).append(weight)
    return weights


def _hidden_modules(matches: dict[TensorSite, Match], run: RunIndex) -> Counter[CallInfo | None]:
    """For each call, the modules that its own code stands for: unrecorded or unmatched ones."""
    uncompared_modules: Counter[CallInfo | None] = Counter()
    compared = {site.call for site in matches}
    by_module: dict[tuple[str, str], list[CallInfo]] = {}
    for call in run.table.calls.values():
        by_module.setdefault((call.key.root, call.module), []).append(call)
        if call not in compared and call.outputs and call.key.kind == "module":
            ancestor = call.parent
            while ancestor and ancestor not in compared:
                ancestor = ancestor.parent
            uncompared_modules[ancestor] += 1
    for root, path in _by_module(run).keys() - by_module.keys():
        while path and (root, path) not in by_module:
            path = path.rpartition(".")[0]
        uncompared_modules.update(by_module.get((root, path), [None]))
    return uncompared_modules
