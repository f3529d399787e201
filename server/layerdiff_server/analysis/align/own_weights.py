"""Each module's own weights, on both sides."""

import math

from layerdiff_core.events import Fingerprint
from layerdiff_server.analysis.align.module_names import ModuleNames
from layerdiff_server.analysis.read.run_index import RunIndex
from layerdiff_server.analysis.read.sites import CallInfo

_PLAIN_DTYPES = ("float32", "float16", "bfloat16")


class OwnWeights:
    def __init__(self, names: ModuleNames, baseline: RunIndex, candidate: RunIndex) -> None:
        self._names = names
        self._baseline, self._candidate = by_module(baseline), by_module(candidate)
        self._run = baseline
        self._described = bool(self._baseline or self._candidate)

    def of(self, call: CallInfo) -> list[Fingerprint] | None:
        """The candidate's, or the baseline's where an engine has packed them away."""
        if not self._described or call.key.kind != "module":
            return None
        ours = self._candidate.get((call.key.root, call.module), [])
        theirs = self._theirs(call)
        return ours if _has_matrix(ours) or not (_has_matrix(theirs) or not ours) else theirs

    def dtypes(self, call: CallInfo | None, vectors_only: bool = False) -> set[str]:
        if call is None:
            return set()
        found = self._candidate.get((call.key.root, call.module), []) + self._theirs(call)
        # Quantized weights are a change to be found, not rounding to be allowed for.
        plain = (w for w in found if w.dtype in _PLAIN_DTYPES)
        return {w.dtype for w in plain if len(w.shape) == 1 or not vectors_only}

    def gain(self, call: CallInfo) -> float:
        """The norm of its matrices over all ranks or of one filter, or its first vector's RMS."""
        plain = [w for w in self.of(call) or () if w.dtype in _PLAIN_DTYPES and 0 not in w.shape]
        if filters := next((w for w in plain if len(w.shape) > 2), None):
            return filters.norm / math.sqrt(filters.shape[0])
        if _has_matrix(plain):
            return math.hypot(*(w.norm for w in plain if len(w.shape) == 2))
        return plain[0].norm / math.sqrt(math.prod(plain[0].shape)) if plain else 0.0

    def score_scale(self, call: CallInfo) -> float:
        """A hint from the baseline's attributes: some models leave out the usual 1/√d."""
        for root, path in self._names.paths(call.key.root, call.module)[:1]:
            model = self._run.model(root)
            numbers = model.attributes.get(path, {}) if model else {}
            scale, size = (
                next((n for name in names if isinstance(n := numbers.get(name), int | float)), 0)
                for names in (("scaling", "scale"), ("head_dim", "head_size", "key_value_proj_dim"))
            )
            if 0 < scale <= 1 and size > 0:
                return float(max(scale * size**0.5, 1))
        return 1.0

    def _theirs(self, call: CallInfo) -> list[Fingerprint]:
        keys = self._names.paths(call.key.root, call.module)
        return [weight for key in keys for weight in self._baseline.get(key, ())]


def by_module(run: RunIndex) -> dict[tuple[str, str], list[Fingerprint]]:
    """By root and path."""
    weights: dict[tuple[str, str], list[Fingerprint]] = {}
    for model in run.models.values():
        for path, weight in model.weights.items():
            weights.setdefault((model.root, path.rpartition(".")[0]), []).append(weight)
    return weights


def _has_matrix(weights: list[Fingerprint]) -> bool:
    return any(len(weight.shape) > 1 for weight in weights)
