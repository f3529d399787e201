"""The differences in weights, attributes and config that could be a culprit's cause."""

from collections.abc import Iterator

from pydantic import JsonValue

from layerdiff.tools.isolation.task import Answer, Repair
from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.measure.weights import WeightPair, pair_weights
from layerdiff_analysis.read.sites import CallInfo
from layerdiff_core.events import ModelDescription
from layerdiff_core.models.isolation import Cause

_FIXED = 0.75  # of the squared error must go with a repair
# These keys of a config differ between healthy runs.
_LABELS = ("transformers_version", "dtype", "torch_dtype", "architectures", "use_cache")


class Suspected:
    """Each trial undoes one difference, in all the culprits that have it."""

    def __init__(self, alignment: Alignment, calls: dict[str, CallInfo]) -> None:
        self._alignment, self._calls = alignment, calls
        self._pairs = pair_weights(alignment.names, alignment.baseline, alignment.candidate)
        trials: dict[tuple[int, str], list[Repair]] = {}
        for repair in (repair for label in calls for repair in self._repairs(label)):
            order = ("weights", "attribute", "config").index(repair.kind)
            trials.setdefault((order, repair.name * bool(order)), []).append(repair)
        self.trials = [trials[key] for key in sorted(trials, key=lambda k: (k[0], -len(trials[k])))]

    def cause(
        self, repairs: list[Repair], answer: Answer, before: float, after: float
    ) -> Cause | None:
        """`repairs` are one culprit's. `before` and `after` are its squared errors."""
        explained = 1 - after / before if before < float("inf") else float(after < before)
        first = repairs[0]
        if not explained >= _FIXED:
            return None
        if first.kind != "weights":
            where = "its" if first.kind == "attribute" else "the config's"
            words = f"{where} {first.name} is {first.ours}, where the baseline has {first.value}"
            return Cause(pattern=first.kind, description=words, explained=explained)
        changes = answer.changes.get(first.module, {})
        if not changes:
            return None
        pattern, words = next(iter(changes.values()))[0], "; ".join(w for _, w in changes.values())
        ours, theirs, _ = self._models(self._calls[first.culprit])
        for repair in (each for each in repairs if each.name in changes):
            if tied := _lost_tie(theirs, repair):
                pattern = "untied_head"
                words = f"its {repair.name} is not tied to {tied}, as the baseline's is"
            elif "freq" in repair.name and (keys := _changed_rope(ours, theirs)):
                pattern, words = "rope_config", f"{words}, and the config's {keys}"
        return Cause(pattern=pattern, description=words, explained=explained)

    def _models(self, call: CallInfo) -> tuple[ModelDescription, ModelDescription, str]:
        """The candidate's and the baseline's, and the module's path in the latter."""
        none = ModelDescription(root="")
        root, path = next(iter(self._alignment.names.paths(call.key.root, call.module)), ("", ""))
        ours = self._alignment.candidate.model(call.key.root)
        theirs = self._alignment.baseline.model(root)
        return ours or none, theirs or none, path

    def _repairs(self, label: str) -> Iterator[Repair]:
        call = self._calls[label]
        ours, theirs, path = self._models(call)
        place = {"culprit": label, "root": call.key.root, "module": call.module}
        pairs = {pair.path: pair for pair in self._pairs}
        changed = self._alignment.candidate.changed_weights.get(call.key.root, {})
        is_same_class = ours.modules.get(call.module) == theirs.modules.get(path)
        for source in (each for each in theirs.weights if each.rpartition(".")[0] == path):
            name = source.rpartition(".")[2]
            own = f"{call.module}.{name}".lstrip(".")
            is_missing = own not in ours.weights and is_same_class and name == "bias"
            if is_missing or own in changed or (own in pairs and self._differs(pairs[own])):
                yield Repair(**place, kind="weights", name=name, value=f"{theirs.root}|{source}")
        mine, other = ours.attributes.get(call.module, {}), theirs.attributes.get(path, {})
        # A value of None is not recorded, so in one class a missing name stands for it.
        for name in sorted(
            mine.keys() | other.keys() if is_same_class else mine.keys() & other.keys()
        ):
            if mine.get(name) != other.get(name):
                yield Repair(
                    **place, kind="attribute", name=name, value=other.get(name), ours=mine.get(name)
                )
        settings, others = _settings(ours), _settings(theirs)
        for key in sorted(settings.keys() & others.keys()):
            if settings[key] != others[key]:
                yield Repair(
                    **place, kind="config", name=key[-1], value=others[key], ours=settings[key]
                )

    def _differs(self, pair: WeightPair) -> bool:
        """A cast counts only where the matrices were not cast too."""
        if pair.differs or pair.candidate.hash == pair.baseline.hash:
            return pair.differs
        matrices = (p for p in self._pairs if len(p.candidate.shape) > 1)
        return len(pair.candidate.shape) == 1 and all(
            p.candidate.dtype == p.baseline.dtype for p in matrices
        )


def _settings(model: ModelDescription) -> dict[tuple[str, ...], JsonValue]:
    """The config's plain values, and those of the configs inside it."""
    found: dict[tuple[str, ...], JsonValue] = {}
    parts = {(): model.config} | {
        (k,): v for k, v in model.config.items() if k.endswith("_config") and isinstance(v, dict)
    }
    for prefix, part in parts.items():
        for key, value in part.items() if prefix != ("quantization_config",) else ():
            if not (key.startswith("_") or key in _LABELS or isinstance(value, dict)):
                found[(*prefix, key)] = value
    return found


def _lost_tie(theirs: ModelDescription, repair: Repair) -> str | None:
    """The module that shares this matrix in the baseline."""
    source = str(repair.value).rpartition("|")[2]
    weight = theirs.weights[source]
    twins = [p for p, w in theirs.weights.items() if p != source and w.hash == weight.hash]
    return twins[0].rpartition(".")[0] if len(twins) == 1 and len(weight.shape) == 2 else None


def _changed_rope(ours: ModelDescription, theirs: ModelDescription) -> str:
    def parameters(model: ModelDescription) -> dict[str, JsonValue]:
        text = model.config.get("text_config")
        config = text if isinstance(text, dict) else model.config
        inner = (config.get(key) for key in ("rope_parameters", "rope_scaling"))
        found = {k: v for each in inner if isinstance(each, dict) for k, v in each.items()}
        return {"rope_theta": config.get("rope_theta")} | found

    mine, other = parameters(ours), parameters(theirs)
    return "; ".join(
        f"{key} is {mine.get(key)}, where the baseline has {other.get(key)}"
        for key in sorted(mine.keys() | other.keys())
        if mine.get(key) != other.get(key)
    )
