"""Which of the baseline's root models stands for each of the candidate's.

A process may run several: a draft and its target, an image tower and a language model, or a
wrapper. Their names only say in which order they first ran, so modules and weights decide.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from layerdiff_core.events import Fingerprint

_SAME_MODEL = 0.98  # of the best likeness. A second copy of a model is compared too.


class Option(NamedTuple):
    """One way to pair two roots."""

    root: str  # the candidate's
    other: str  # the baseline's
    places: dict[str, str]  # the modules that both ran, from the candidate's path to the other's
    likeness: float  # 1 for the same modules with the same weights


def likeness(
    places: Mapping[str, str],
    sizes: tuple[int, int],
    ours: Mapping[str, Fingerprint],
    theirs: Mapping[str, Fingerprint],
) -> float:
    """`sizes` counts each side's modules. The weights are each module's largest, by its path."""
    distances = (_distance(ours.get(path), theirs.get(other)) for path, other in places.items())
    return sum(1 - distance for distance in distances) / max(sum(sizes) - len(places), 1)


def choose(options: list[Option]) -> tuple[list[Option], set[str]]:
    """The pairs, and the candidate's roots that are further copies of a model that is paired.

    A root can have several partners if they cover different modules, as a tower and a decoder do.
    """
    chosen: list[Option] = []
    spare: list[Option] = []
    for option in sorted(options, key=lambda o: (-o.likeness, o.root != o.other, o.root, o.other)):
        (spare if any(_conflict(option, other) for other in chosen) else chosen).append(option)
    copies = set()
    for option in spare:
        rivals = [other for other in chosen if _conflict(option, other)]
        if all(
            r.root != option.root and option.likeness >= _SAME_MODEL * r.likeness for r in rivals
        ):
            chosen.append(option)
            copies.add(option.root)
    return chosen, copies


def _conflict(option: Option, other: Option) -> bool:
    if option.root == other.root:
        shared = option.places.keys() & other.places.keys()
    elif option.other == other.other:
        shared = set(option.places.values()) & set(other.places.values())
    else:
        return False
    return 2 * len(shared) >= min(len(option.places), len(other.places))


def _distance(ours: Fingerprint | None, theirs: Fingerprint | None) -> float:
    """From 0 for equal or unknown weights to 1 for unrelated ones."""
    if ours is None or theirs is None or ours.hash == theirs.hash:
        return 0.0
    if not all("float" in w.dtype and "float8" not in w.dtype for w in (ours, theirs)):
        return 0.0
    if ours.shape != theirs.shape or len(ours.buckets) != len(theirs.buckets):
        return 0.9  # a shard is still more alike than a missing module
    gap = np.linalg.norm(np.subtract(ours.buckets, theirs.buckets)) / (theirs.norm or 1)
    return float(np.fmin(gap, 0.9))
