"""Each module's own weights, on both sides."""

import math

from layerdiff_analysis.align.module_names import ModuleNames
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.sites import CallInfo
from layerdiff_core.events import Fingerprint, InputRounding

_PLAIN_DTYPES = ("float32", "float16", "bfloat16")


class OwnWeights:
    def __init__(self, names: ModuleNames, baseline: RunIndex, candidate: RunIndex) -> None:
        self._names = names
        self._baseline, self._candidate = by_module(baseline), by_module(candidate)
        self._run = baseline
        self._roundings = [_roundings(run) for run in (candidate, baseline)]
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
        sized = (w for w in self.of(call) or () if 0 not in w.shape)
        plain = [w for w in sized if w.dtype in _PLAIN_DTYPES or not w.buckets]
        if filters := next((w for w in plain if len(w.shape) > 2), None):
            return filters.norm / math.sqrt(filters.shape[0])
        if _has_matrix(plain):
            return math.hypot(*(w.norm for w in plain if len(w.shape) == 2))
        return plain[0].norm / math.sqrt(math.prod(plain[0].shape)) if plain else 0.0

    def input_rounding(self, call: CallInfo, with_inner: bool) -> InputRounding | None:
        """As the runs declare it. `with_inner` also looks at the modules inside the call."""
        if not any(self._roundings):
            return None
        places = [(call.key.root, call.module)], self._names.paths(call.key.root, call.module)
        found = [
            next(filter(None, (_declared(own, key, with_inner) for key in keys)), None)
            for own, keys in zip(self._roundings, places, strict=True)
        ]
        return next((r for r in found if r and (all(found) or not r.is_in_format)), None)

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


def _roundings(run: RunIndex) -> dict[tuple[str, str], InputRounding]:
    models = run.models.values()
    return {(m.root, path): each for m in models for path, each in m.input_rounding.items()}


def _declared(
    roundings: dict[tuple[str, str], InputRounding], key: tuple[str, str], with_inner: bool
) -> InputRounding | None:
    if key in roundings or not with_inner:
        return roundings.get(key)
    root, start = key[0], f"{key[1]}."
    inner = (r for (own, path), r in roundings.items() if own == root and path.startswith(start))
    return next(inner, None)


def _has_matrix(weights: list[Fingerprint]) -> bool:
    return any(len(weight.shape) > 1 for weight in weights)
