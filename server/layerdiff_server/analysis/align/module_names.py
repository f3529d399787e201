"""Which of the baseline's calls stands for each of the candidate's, by name."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from layerdiff_server.analysis.read.sites import CallInfo, CallKey, SiteTable

# Path components that wrappers add.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "module"}
_PREFIX_DEPTH = 3
_CACHED_PATHS = 1 << 14


@lru_cache(maxsize=_CACHED_PATHS)
def role(path: str) -> str:
    """The path with its layer numbers left open."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


class ModuleNames:
    def __init__(
        self, baseline: SiteTable, candidate: SiteTable, given: Mapping[str, str | list[str]]
    ) -> None:
        self._given = [
            (re.compile(re.escape(path).replace(r"\*", r"([^.]+(?:\.[^.]+)*?)", 4)), targets)
            for path, targets in given.items()
        ]
        self._inferred: dict[str, list[str]] = {}
        ours, theirs = _places(candidate), _places(baseline)
        self.roots: dict[str, set[str]] = {}
        self._prefixes: dict[tuple[str, str], tuple[str, str]] = {}
        for root, places in ours.items():
            self._pair_root(root, places, theirs, set(ours))
        self._counterparts: dict[CallInfo, list[CallInfo]] = {}
        self._paths: dict[tuple[str, str], list[tuple[str, str]]] = {}
        self._keys = _shared_context_keys(baseline, candidate)
        self._baseline = {self._plain(key): call for key, call in baseline.calls.items()}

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
            roots = (key._replace(root=root) for root in sorted(self.roots.get(key.root, ())))
            found = [self._baseline[key] for key in roots if key in self._baseline]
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

    def _pair_root(
        self, root: str, places: set[str], theirs: dict[str, set[str]], own_roots: set[str]
    ) -> None:
        # A root that both runs have stands for itself alone: a draft model is not its target.
        others = [root] if root in theirs else [name for name in theirs if name not in own_roots]
        self.roots[root] = set()
        for other in others:
            prefixes, shared = _best_prefixes(places, theirs[other])
            mapped = sum(target in theirs[other] for p in places for target in self._mapped(p))
            if other == root or shared + mapped > 0 or len(others) == len(own_roots) == 1:
                self.roots[root].add(other)
                self._prefixes[root, other] = prefixes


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


def _best_prefixes(ours: set[str], theirs: set[str]) -> tuple[tuple[str, str], int]:
    """The swap of leading components under which most paths agree, and how many then do."""
    shared = len((ours & theirs) - {""})
    if 2 * shared >= min(len(ours), len(theirs)):
        return ("", ""), shared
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
    return (best, votes[best]) if votes[best] > shared else (("", ""), shared)


def _cuts(path: str) -> list[tuple[str, str]]:
    """A prefix never holds a layer number: layer 3 is not layer 5 under another name."""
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
