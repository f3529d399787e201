"""A run's gradients by parameter and step, beside another run's."""

import base64

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.events import GradientSummary
from layerdiff_core.models.api import Gradient
from layerdiff_server.store.runs.frames import events
from layerdiff_server.store.runs.runs import RunRecord
from layerdiff_server.store.store import Store

_Key = tuple[int, int, str]  # step, rank, parameter


def gradients(
    store: Store, run: RunRecord, baseline: RunRecord | None, parameter: str | None = None
) -> list[Gradient]:
    """In order of step and rank."""
    theirs = _summaries(store, baseline, parameter) if baseline else {}
    ours = sorted(_summaries(store, run, parameter).items(), key=lambda item: item[0][:2])
    return [_gradient(summary, key[1], theirs.get(key)) for key, summary in ours]


def _summaries(store: Store, run: RunRecord, parameter: str | None) -> dict[_Key, GradientSummary]:
    return {
        (event.step, rank, event.parameter): event
        for rank, event in events(store, run, GradientSummary)
        if parameter in (None, event.parameter)
    }


def _gradient(summary: GradientSummary, rank: int, other: GradientSummary | None) -> Gradient:
    gradient = Gradient(rank=rank, **summary.model_dump(include=set(Gradient.model_fields)))
    if other is not None:
        gradient.baseline_norm, gradient.identical = other.norm, other.hash == summary.hash
        ours, theirs = _signs(summary), _signs(other)
        if len(ours) == len(theirs) > 0:
            gradient.equal_signs = float((ours == theirs).mean())
            gradient.signs_compared = len(ours)
    return gradient


def _signs(summary: GradientSummary) -> NDArray[np.uint8]:
    """Empty if the text is not what its count says."""
    try:
        packed = np.frombuffer(base64.b64decode(summary.signs, validate=True), np.uint8)
    except ValueError:
        return np.zeros(0, np.uint8)
    fits = len(packed) == -(-summary.sign_count // 8)
    return np.unpackbits(packed)[: summary.sign_count if fits else 0]
