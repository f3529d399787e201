"""Isolating and golden files at full size, on the zoo's model. Run with -s to see the figures."""

import json
import time
from pathlib import Path

import pytest
import torch

from layerdiff import isolate
from tests.gates.conftest import fresh_agent, layerdiff, record  # noqa: F401
from tests.isolation.test_isolate import blamed, each, int4
from tests.support.tiny_models import alter

pytestmark = pytest.mark.sweep

SOME_TOKENS = {"stale_kv_at_decode", "one_bad_row", "overflow"}


@pytest.fixture
def zoo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "zoo")
    import run

    return run


@pytest.fixture
def ids(zoo):
    return zoo.token_ids()


@pytest.fixture
def work(zoo, ids):
    return lambda model: zoo.serve(model, ids)


@torch.no_grad()
def log_p(model, ids):
    return model(ids).logits[0].double().log_softmax(-1)


def test_a_golden_file_finds_every_fault_that_touches_all_tokens(zoo, work, record, layerdiff):  # noqa: F811
    record("base", zoo.load(), work)
    assert layerdiff("export", "base", "--max-size", "1MB", "-o", "golden.ldrun").code == 0
    assert Path("golden.ldrun").stat().st_size <= 1 << 20
    found, planted = {}, {}
    for name in [None, *sorted(set(zoo.FAULTS) - SOME_TOKENS)]:
        model = zoo.load(attention="eager")
        planted[name] = zoo.FAULTS[name](model, 14) if name else []
        record("candidate", model, work)
        report = json.loads(layerdiff("compare", "golden.ldrun", "candidate", "--json").out)
        assert report["verdict"] != "inconclusive", (name, report["summary"])
        found[name] = [culprit["module"] for culprit in report["culprits"]]
    assert found == planted


def test_log_probabilities_are_those_of_whole_logits(zoo, ids, work, record, layerdiff):  # noqa: F811
    models = {"base": zoo.load(), "half": zoo.load("bfloat16")}
    for name, model in models.items():
        record(name, model, lambda each: zoo.serve(each, ids, "whole"))
    ours, theirs = (log_p(m, ids)[:-1].gather(1, ids[0, 1:, None]) for m in models.values())
    output = json.loads(layerdiff("compare", "base", "half", "--json").out)["output"]
    gaps = (ours - theirs).abs()
    assert output["logprob_diff_mean"] == pytest.approx(gaps.mean().item(), rel=0.02)
    assert output["logprob_diff_max"] == pytest.approx(gaps.max().item(), rel=0.02)


@pytest.mark.parametrize(
    ("dtype", "attention", "schedule"),
    [
        ("float32", "eager", "chunked"),
        ("bfloat16", "sdpa", "decode"),
        ("bfloat16", "eager", "whole"),
        ("float16", "sdpa", "decode"),
    ],
)
def test_healthy_pairs_have_no_culprit(zoo, ids, dtype, attention, schedule):
    baseline, candidate = zoo.load(), zoo.load(dtype, attention)
    report = isolate(
        baseline, candidate, lambda m: zoo.serve(m, ids, "decode" if m is baseline else schedule)
    )
    assert (report.verdict, report.culprits) == ("within_noise", []), report.summary


def test_one_percent_of_noise_in_every_layer(zoo, work):
    candidate, paths = zoo.load("bfloat16", "eager"), each("mlp.down_proj", 30)
    for path in paths:
        alter(candidate, path, lambda y: (y * (1 + 0.01 * torch.randn(y.shape))).to(y.dtype))
    assert blamed(isolate(zoo.load("bfloat16"), candidate, work)) == paths


def test_int4(zoo, ids):
    baseline, candidate = zoo.load(), zoo.load()
    linears = {path: m for path, m in candidate.named_modules() if path.endswith("_proj")}
    whole = {path: linear.weight.data for path, linear in linears.items()}
    expected, sweep, start = log_p(baseline, ids), [], time.process_time()
    for path, linear in linears.items():
        linear.weight.data = int4(whole[path])
        sweep.append(float((expected.exp() * (expected - log_p(candidate, ids))).sum(1).mean()))
        linear.weight.data = whole[path]
    swept = time.process_time() - start
    for path, linear in linears.items():
        linear.weight.data = int4(whole[path])

    def run():
        return isolate(baseline, candidate, lambda m: zoo.serve(m, ids, "whole"), "quantization")

    start = time.process_time()
    report = run()
    harms = {layer.module: layer.harm for layer in report.layers}
    ranks = torch.tensor([sweep, [harms[path] for path in linears]]).argsort().argsort()
    correlation = float(ranks.double().corrcoef()[0, 1])
    print(f"{correlation=:.3f}; {time.process_time() - start:.1f} CPU seconds against {swept:.1f}")
    assert (report.verdict, report.culprits) == ("within_noise", []) and correlation >= 0.85
    broken = "model.layers.9.self_attn.o_proj"
    linears[broken].weight.data = int4(whole[broken], shift=1)
    assert blamed(run()) == [broken]
