"""Healthy runs of pretrained models, in which trained weights amplify rounding the most."""

import pytest

from benchmarks.accuracy.cases import Run
from tests.support.forked import compare

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize(
    ("subject", "text", "baseline", "candidate"),
    [
        ("llama", 17, "float32", ("bfloat16", "eager", "whole")),  # small rows of logits
        ("distilgpt2", 16, "bfloat16", ("bfloat16", "sdpa", "batched")),  # of the last norm
        ("bert", 19, "float32", ("float16", "eager")),  # of a projection
        ("distilbert", 18, "bfloat16", ("bfloat16", "sdpa")),  # tokens that err alike
        ("flan", 21, "float32", ("bfloat16", "eager")),  # few tokens, all alike
        ("t5", 28, "float32", ("bfloat16", "eager")),  # the start of a massive activation
        ("e5", 24, "float32", ("bfloat16", "eager")),  # attention scores of 400
        ("dinov2", 61, "float32", ("bfloat16", "eager")),  # attention weights as a second output
    ],
)
def test_it_passes(tmp_path, subject, text, baseline, candidate):
    runs = Run(subject, text, baseline, "eager"), Run(subject, text, *candidate)
    report = compare(*(run.recorded(tmp_path) for run in runs))
    assert report.verdict == "within_noise", report.summary
