"""A seeded corner of the accuracy benchmark."""

import pytest

from benchmarks.accuracy.cases import faulty_pairs, healthy_pairs, outcome
from tests.support.forked import compare


@pytest.mark.parametrize(
    "subject",
    ["bert", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("distilgpt2", "t5"))],
)
def test_healthy_pairs_are_cleared_and_faults_are_named(subject, tmp_path):
    pairs = healthy_pairs(subject, seed=0, count=3) + faulty_pairs(subject, seed=0, count=5)
    outcomes = {
        candidate.name: outcome(
            compare(baseline.recorded(tmp_path), candidate.recorded(tmp_path)), candidate
        )
        for baseline, candidate in pairs
    }
    assert outcomes == dict.fromkeys(outcomes, "right")
