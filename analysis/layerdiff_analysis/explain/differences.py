"""How the two runs differ in environment, config and weights."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.measure.weights import WeightPair
from layerdiff_core.events import ADAPTER_KEY, Fingerprint
from layerdiff_core.models.report import Difference
from layerdiff_core.render.numbers import counted

_MOST_WEIGHTS = 200


def differences(alignment: Alignment, weights: list[WeightPair]) -> list[Difference]:
    baseline, candidate = alignment.baseline, alignment.candidate
    both_generate = all(
        any(key.startswith("generation.") for key in run.environment)
        for run in (baseline, candidate)
    )
    # llama.cpp has few of torch's settings and of transformers' keys. Their absence is no change.
    is_port = baseline.environment.get("engine") != candidate.environment.get("engine")
    found = [
        Difference(kind="environment", key=key, baseline=theirs, candidate=ours)
        for key, theirs, ours in _changed(baseline.environment, candidate.environment)
        if key != "command" and (both_generate or not key.startswith("generation."))
        if not key.startswith(ADAPTER_KEY)  # replay does not repeat these paths
        if not (is_port and None in (theirs, ours)) or key in ("engine", "kv_cache")
    ]
    for root, others in alignment.names.roots.items():
        ours = candidate.model(root)
        theirs = next(filter(None, map(baseline.model, sorted(others))), None)
        if ours and theirs:
            configs = [
                _flat({"class": m.root, "source": m.source, **m.config}) for m in (theirs, ours)
            ]
            if not (ours.config and theirs.config):  # one engine keeps it elsewhere
                configs = [{"class": m.root} for m in (theirs, ours)]
            found += [
                Difference(kind="config", key=key, baseline=before, candidate=after)
                for key, before, after in _changed(*configs)
                if not (is_port and None in (before, after))
            ]
    found += _attribute_differences(alignment)
    return [*found, *_changes_during_runs(alignment), *_weight_differences(weights)]


def changed_attributes(
    alignment: Alignment, root: str, path: str
) -> list[tuple[str, JsonValue, JsonValue]]:
    """Those that the module has in both runs."""
    model = alignment.candidate.model(root)
    ours = model.attributes.get(path, {}) if model else {}
    for other_root, other in alignment.names.paths(root, path)[:1] if ours else ():
        described = alignment.baseline.model(other_root)
        theirs = described.attributes.get(other, {}) if described else {}
        return [
            entry for entry in _changed(theirs, ours) if entry[0] in ours and entry[0] in theirs
        ]
    return []


def _attribute_differences(alignment: Alignment) -> list[Difference]:
    """One entry for the layers that share a change."""
    groups: dict[tuple[str, str, str], tuple[JsonValue, JsonValue, list[str]]] = {}
    for root in alignment.names.roots:
        model = alignment.candidate.model(root)
        for path in model.attributes if model else ():
            for name, theirs, ours in changed_attributes(alignment, root, path):
                key = f"{path}.{name}".lstrip(".")
                shared = role(key), repr(theirs), repr(ours)
                groups.setdefault(shared, (theirs, ours, []))[2].append(key)
    return [
        Difference(
            kind="attribute",
            key=keys[0] if len(keys) == 1 else shared,
            baseline=theirs,
            candidate=ours,
            note=f"in {len(keys)} layers" if len(keys) > 1 else "",
        )
        for (shared, _, _), (theirs, ours, keys) in list(groups.items())[:_MOST_WEIGHTS]
    ]


def _changes_during_runs(alignment: Alignment) -> Iterator[Difference]:
    sides = [
        {
            path: f"changed by step {step}"
            for paths in run.changed_weights.values()
            for path, step in paths.items()
        }
        for run in (alignment.baseline, alignment.candidate)
    ]
    for path, theirs, ours in _changed(*sides)[:_MOST_WEIGHTS]:
        yield Difference(
            kind="weight", key=path, baseline=theirs, candidate=ours, note="changed during the run"
        )


def _changed(
    baseline: Mapping[str, JsonValue], candidate: Mapping[str, JsonValue]
) -> list[tuple[str, JsonValue, JsonValue]]:
    triples = (
        (k, _strict(baseline.get(k)), _strict(candidate.get(k)))
        for k in sorted({*baseline, *candidate})
    )
    return [(key, theirs, ours) for key, theirs, ours in triples if theirs != ours]


def _strict(value: JsonValue) -> JsonValue:
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _flat(config: Mapping[str, JsonValue], prefix: str = "") -> dict[str, JsonValue]:
    flat: dict[str, JsonValue] = {}
    for key, value in config.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _weight_differences(weights: list[WeightPair]) -> Iterator[Difference]:
    casts: Counter[tuple[str, str]] = Counter()
    changed: list[tuple[WeightPair, str]] = []
    transposed = 0
    for pair in weights:
        if pair.differs:
            size = "holds NaN or Inf" if not pair.rel_l2 else f"differs by about {pair.rel_l2:.2%}"
            changed.append((pair, size))
        elif pair.rel_l2 is None and pair.same_values:
            transposed += 1
        elif pair.rel_l2 is None and pair.rank is None:
            changed.append((pair, "another shape or number format; values not compared"))
        elif pair.baseline.dtype != pair.candidate.dtype:
            casts[pair.baseline.dtype, pair.candidate.dtype] += 1
    for pair, note in changed[:_MOST_WEIGHTS]:
        yield Difference(
            kind="weight",
            key=pair.path,
            baseline=_described(pair.baseline),
            candidate=_described(pair.candidate),
            note=note + ("" if pair.rank is None else f" on rank {pair.rank}"),
        )
    if len(changed) > _MOST_WEIGHTS:
        key = f"{len(changed) - _MOST_WEIGHTS} more weights"
        yield Difference(kind="weight", key=key, baseline=None, candidate=None, note="also differ")
    if transposed:
        key, note = counted(transposed, "weight"), "the same norms, in another layout"
        yield Difference(kind="weight", key=key, baseline=None, candidate=None, note=note)
    for (theirs, ours), count in casts.items():
        key = counted(count, "weight")
        yield Difference(kind="weight", key=key, baseline=theirs, candidate=ours, note="cast only")


def _described(weight: Fingerprint) -> str:
    return f"{weight.dtype}{weight.shape}, norm {weight.norm:.6g}"
