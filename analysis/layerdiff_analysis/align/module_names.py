"""Which of the baseline's calls stands for each of the candidate's, by name."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import product
from math import prod

from layerdiff_analysis.align import roots
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.sites import CallInfo, CallKey, SiteTable
from layerdiff_core.events import Fingerprint

# Path components that wrappers add.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "module"}
_PREFIX_DEPTH = 3
_CACHED_PATHS = 1 << 14


@lru_cache(maxsize=_CACHED_PATHS)
def role(path: str) -> str:
    """The path with its layer numbers left open."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def map_pattern(entry: str) -> re.Pattern[str]:
    """A module map's entry. Each `*` matches, and captures, one or more parts of a path."""
    return re.compile(re.escape(entry).replace(r"\*", r"([^.]+(?:\.[^.]+)*?)", 4))


class ModuleNames:
    def __init__(
        self, baseline: RunIndex, candidate: RunIndex, given: Mapping[str, str | list[str]]
    ) -> None:
        self._given = [(map_pattern(path), targets) for path, targets in given.items()]
        self._inferred: dict[str, list[str]] = {}
        self._prefixes: dict[tuple[str, str], tuple[str, str]] = {}
        pairs, self.copies = roots.choose(self._root_options(baseline, candidate))
        self.roots: dict[str, set[str]] = {key.root: set() for key in candidate.table.calls}
        for pair in pairs:
            self.roots[pair.root].add(pair.other)
        # The candidate's and the baseline's, the largest model first.
        pairs.sort(key=lambda pair: (pair.root in self.copies, -len(pair.places)))
        self.paired_roots = (
            list(dict.fromkeys(pair.root for pair in pairs)),
            list(dict.fromkeys(pair.other for pair in pairs)),
        )
        self._counterparts: dict[CallInfo, list[CallInfo]] = {}
        self._paths: dict[tuple[str, str], list[tuple[str, str]]] = {}
        self._keys = _shared_context_keys(baseline.table, candidate.table)
        self._baseline = {self._plain(key): call for key, call in baseline.table.calls.items()}

    def adopt(self, pairs: Mapping[CallInfo, CallInfo]) -> None:
        """Take in pairs that were inferred."""
        self._inferred |= {call.key.place: [other.key.place] for call, other in pairs.items()}
        self._counterparts.clear()
        self._paths.clear()

    def paths(self, root: str, path: str) -> list[tuple[str, str]]:
        """The baseline's (root, path) for a module or weight, whether or not it exists."""
        if (root, path) not in self._paths:
            targets = self._mapped(path)
            self._paths[root, path] = [
                (other, target)
                for other in sorted(self.roots.get(root, ()))
                for target in targets or [_swap(_unwrapped(path), *self._prefixes[root, other])]
            ]
        return self._paths[root, path]

    def counterparts(self, call: CallInfo) -> list[CallInfo]:
        """One call, or the parts that the user's map lists for a fused module, or none."""
        if call not in self._counterparts:
            self._counterparts[call] = self._look_up(call)
        return self._counterparts[call]

    def _look_up(self, call: CallInfo) -> list[CallInfo]:
        key = self._plain(call.key)
        keys = [
            key._replace(root=r, place=_unwrapped(p))
            for r, p in self.paths(key.root, call.key.place)
        ]
        found = [self._baseline[key] for key in keys if key in self._baseline]
        if not found and not key.place:  # the roots themselves, whatever their prefixes
            tops = (key._replace(root=root) for root in sorted(self.roots.get(key.root, ())))
            found = [self._baseline[key] for key in tops if key in self._baseline]
        return found if self._mapped(call.key.place) else found[:1]

    def _plain(self, key: CallKey) -> CallKey:
        context = tuple((name, str(value)) for name, value in key.context if name in self._keys)
        kind = "module" if key.kind == "dump" else key.kind
        return key._replace(kind=kind, place=_unwrapped(key.place), context=context)

    def _mapped(self, path: str) -> list[str]:
        if path in self._inferred:
            return self._inferred[path]
        for pattern, targets in self._given:
            if match := pattern.fullmatch(path):
                listed = [targets] if isinstance(targets, str) else targets
                return [_filled(target, match.groups()) for target in listed]
        return []

    def _root_options(self, baseline: RunIndex, candidate: RunIndex) -> list[roots.Option]:
        ours, theirs = _places(candidate.table), _places(baseline.table)
        is_plain = len(ours) == len(theirs) == 1
        weights = [
            {root: {} if is_plain else _largest_weights(run, root) for root in places}
            for run, places in ((candidate, ours), (baseline, theirs))
        ]
        options = []
        for root, other in product(ours, theirs):
            self._prefixes[root, other] = prefixes = _best_prefixes(ours[root], theirs[other])
            targets = {p: (self._mapped(p) or [_swap(p, *prefixes)])[0] for p in ours[root]}
            shared = {p: t for p, t in targets.items() if t in theirs[other] and (p or t)}
            if shared or root == other or is_plain:
                sizes = len(ours[root] - {""}), len(theirs[other] - {""})
                likeness = roots.likeness(shared, sizes, weights[0][root], weights[1][other])
                options.append(roots.Option(root, other, shared, likeness))
        return options


def _largest_weights(run: RunIndex, root: str) -> dict[str, Fingerprint]:
    """By the path of their module."""
    model = run.model(root)
    ordered = sorted(model.weights.items() if model else (), key=lambda item: prod(item[1].shape))
    return {_unwrapped(path.rpartition(".")[0]): weight for path, weight in ordered}


def _places(table: SiteTable) -> dict[str, set[str]]:
    places: dict[str, set[str]] = {}
    for key in table.calls:
        places.setdefault(key.root, set()).add(_unwrapped(key.place))
    return places


@lru_cache(maxsize=_CACHED_PATHS)
def _unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _filled(target: str, groups: Iterable[str]) -> str:
    for group in groups:
        target = target.replace("*", group, 1)
    return target


def _swap(path: str, ours: str, theirs: str) -> str:
    if not (path + ".").startswith(ours):
        return path
    return (theirs + (path + ".")[len(ours) :]).strip(".")


def _best_prefixes(ours: set[str], theirs: set[str]) -> tuple[str, str]:
    """The swap of leading components under which most paths agree."""
    shared = len((ours & theirs) - {""})
    if 2 * shared >= min(len(ours), len(theirs)):
        return "", ""
    heads: dict[str, list[str]] = {}
    for path in theirs:
        for head, tail in _cuts(path):
            heads.setdefault(tail, []).append(head)
    votes = Counter(
        (head, other)
        for path in ours
        for head, tail in _cuts(path)
        for other in heads.get(tail, ())
    )
    best = min(votes, key=lambda pair: (-votes[pair], len("".join(pair)), pair), default=("", ""))
    return best if votes[best] > shared else ("", "")


def _cuts(path: str) -> list[tuple[str, str]]:
    """Each split into a prefix and the rest. A prefix has no number, so layers keep theirs."""
    parts = path.split(".")
    return [
        ("".join(part + "." for part in parts[:cut]), ".".join(parts[cut:]))
        for cut in range(min(_PREFIX_DEPTH + 1, len(parts)))
        if path and not any(part.isdigit() for part in parts[:cut])
    ]


def _shared_context_keys(baseline: SiteTable, candidate: SiteTable) -> set[str]:
    """Context that tells dumps apart. A key with one value in each run only labels the run."""
    ours, theirs = _context_values(candidate), _context_values(baseline)
    return {
        key for key in ours | theirs if len(ours.get(key, ())) > 1 or len(theirs.get(key, ())) > 1
    }


def _context_values(table: SiteTable) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for key in table.calls:
        for name, value in key.context:
            values.setdefault(name, set()).add(str(value))
    return values
