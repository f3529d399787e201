"""Fits the spreads of the model of noise to healthy pairs."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.detect.detector import Detector
from layerdiff_analysis.blame.noise import NOISE, NoiseModel
from layerdiff_analysis.blame.predict.expected import Expected

# Added to the widest spread that any healthy pair needs. It raises limits by about 30%.
HEADROOM = 0.05
_TRIED = [0.09 * 1.05**n for n in range(36)]


class Spreads(NamedTuple):
    row_wise: float
    mixing: float


def needed(expected: Expected) -> Spreads:
    """The least spreads under which no node and no role of a healthy pair raises an alarm.

    An alarm that no spread clears is another term's, and is left out.
    """
    trial, cleared_at = copy.copy(expected), {False: _TRIED[0], True: _TRIED[0]}
    alarms = [[node] for node in expected.nodes if not node.is_choice]
    roles = Detector(expected).priors.peers.values()
    alarms += [peers for peers in roles if len(peers) >= expected.model.least_peers]
    for spread in _TRIED:
        trial.model = replace(expected.model, row_wise=spread, mixing=spread)
        detector, left = Detector(trial), []
        for nodes in alarms:
            if _strength(detector, nodes) > 1:
                left.append(nodes)
            else:
                cleared_at[nodes[0].mixes_rows] = spread
        if not (alarms := left):
            break
    return Spreads(cleared_at[False], cleared_at[True])


def fit(pairs: Iterable[Spreads]) -> NoiseModel:
    row_wise, mixing = (round(HEADROOM + max(each), 3) for each in zip(*pairs, strict=True))
    return replace(NOISE, row_wise=row_wise, mixing=mixing)


def _strength(detector: Detector, nodes: list[MatchedTensor]) -> float:
    if len(nodes) > 1:
        return detector.priors.role_strength(nodes)
    score = detector.score(nodes[0])
    return score.strength if score else 0.0
