"""What a verdict may rest on."""

import json

import pytest
import torch

from layerdiff_analysis.align import alignment
from layerdiff_analysis.blame import sample
from layerdiff_analysis.comparison import Comparison
from layerdiff_analysis.detail import Neighbour, neighbours, whole_pair
from layerdiff_core.events import Goodbye, Loss
from tests.support import tiny_models as tiny
from tests.support.forked import compare
from tests.support.health import health_findings
from tests.support.synthetic import MemoryRun, synthetic_frames

TOKENS = tiny.ids(16)
LINEAR = "model.layers.1.mlp.up_proj"


def inconclusive(report, words):
    return report.verdict == "inconclusive" and words in report.summary and not report.culprits


def test_lost_frames_spoil_a_pass_but_not_a_regression():
    baseline = MemoryRun(synthetic_frames("base"))
    first, _, last = synthetic_frames("gap")
    report = compare(baseline, MemoryRun([first, last]))
    assert inconclusive(report, "lost")
    assert report.coverage.frames_lost == 1
    first, _, last = synthetic_frames("gap", fault="layers.1")
    assert compare(baseline, MemoryRun([first, last])).verdict == "regression"


def test_counted_drops_reach_the_report():
    frames = list(synthetic_frames("drops"))
    frames[-1].events.append(Loss(reason="the queue was full", passes=2))
    report = compare(MemoryRun(synthetic_frames("base")), MemoryRun(frames))
    assert inconclusive(report, "lost")
    assert report.coverage.losses == ["The candidate lost 2 passes: the queue was full."]


def test_a_killed_run_passes_only_if_it_lacks_no_request():
    baseline, frames = MemoryRun(synthetic_frames("base")), list(synthetic_frames("killed"))
    frames[-1].events.remove(Goodbye())
    assert compare(baseline, MemoryRun(frames)).verdict == "identical"
    assert inconclusive(compare(baseline, MemoryRun(frames[:2])), "lacks 1 of the baseline's")
    frames[1].events.append(Goodbye())
    report = compare(baseline, MemoryRun(frames[:2]))
    assert (report.verdict, report.coverage.tokens_compared) == ("identical", 16)


def test_a_growing_run_gives_the_same_report_as_a_finished_one():
    baseline = MemoryRun(synthetic_frames("base"))
    first, *rest = synthetic_frames("growing", fault="layers.3")
    candidate = MemoryRun([first])
    comparison = Comparison(baseline, candidate)
    widths = [len(tile.columns) for tile in comparison.advance()]
    for frame in rest:
        candidate.add(frame)
        assert comparison.is_current()
        widths += [len(tile.columns) for tile in comparison.advance()]
    assert widths == [8, 8, 8]
    grown, whole = comparison.report(), compare(baseline, candidate)
    assert grown.culprits == whole.culprits
    assert [layer.rel_l2 for layer in grown.layers] == pytest.approx(
        [x.rel_l2 for x in whole.layers]
    )


def test_one_bad_token_survives_the_sampling_of_a_long_run(monkeypatch):
    monkeypatch.setattr(sample, "FAIR_TOKENS", 32)
    monkeypatch.setattr(sample, "SUSPICIOUS_TOKENS", 8)
    monkeypatch.setattr(alignment, "CHUNK_CELLS", 500)
    shape = {"tokens": 400, "per_frame": 1, "modules": 3}
    frames = list(synthetic_frames("long", noise=1e-7, **shape))
    frames[251].passes = list(synthetic_frames("bad", fault="layers.1", **shape))[251].passes
    report = compare(MemoryRun(synthetic_frames("base", **shape)), MemoryRun(frames))
    assert [(c.module, c.first_position) for c in report.culprits] == [("layers.1", 251)]
    assert report.coverage.tokens_compared == 400
    assert "come from 40 tokens" in report.notes[0]


@pytest.mark.parametrize("other", ["wider", "reseeded", "bert"])
def test_different_models_are_no_regression(record, other):
    model = tiny.llama()
    different = {
        "wider": lambda: tiny.llama(hidden_size=128, intermediate_size=256),
        "bert": tiny.bert,
    }.get(other, tiny.llama)()
    if other == "reseeded":
        different = type(model)(model.config).eval()
    report = compare(record(lambda: model(TOKENS)), record(lambda: different(TOKENS)))
    assert inconclusive(report, "different models"), report.summary


def test_a_shared_first_token_is_no_pass(record):
    model = tiny.llama()
    other = torch.cat([TOKENS[:, :1], tiny.ids(15, seed=5)], dim=1)
    report = compare(record(lambda: model(TOKENS)), record(lambda: model(other)))
    assert inconclusive(report, "but the first")


def test_few_modules_are_no_pass_and_blame_stays_honest(record):
    model = tiny.llama()
    baseline = record(lambda: model(TOKENS))
    few = {"LAYERDIFF_INCLUDE": "model.layers.2.mlp"}
    report = compare(baseline, record(lambda: model(TOKENS), **few))
    assert inconclusive(report, "modules could be compared")
    assert LINEAR in report.coverage.modules_baseline_only
    tiny.alter(model, LINEAR, lambda out: out * 2)
    report = compare(baseline, record(lambda: model(TOKENS), **few))
    assert (report.verdict, report.culprits) == ("regression", [])
    assert "not recorded" in report.summary


def test_whole_tensors_make_the_metrics_exact(record):
    model, kept = tiny.llama(), {"LAYERDIFF_FULL": f"{LINEAR},lm_head"}
    half = tiny.cast(model, torch.bfloat16)
    runs = [record(lambda m=m: m(TOKENS), **kept) for m in (model, half)]
    report = compare(*runs)
    layers = {layer.module: layer for layer in report.layers}
    with torch.no_grad():
        r, c = (m(TOKENS).logits[0].double() for m in (model, half))
    head = layers["lm_head"]
    assert head.rel_l2 == pytest.approx(((c - r).norm() / r.norm()).item(), rel=1e-5)
    assert head.max_abs_lower == head.max_abs_upper == pytest.approx((c - r).abs().max().item())
    kl = (r.softmax(-1) * (r.log_softmax(-1) - c.log_softmax(-1))).sum(-1).mean().item()
    assert head.kl == pytest.approx(kl, rel=1e-5)
    assert head.precision["rel_l2"] == head.precision["kl"] == "exact"
    assert layers["model.norm"].precision["rel_l2"] in ("estimate", "exact")
    assert layers["model.layers.0.mlp"].precision["rel_l2"] == "estimate"
    assert torch.equal(torch.from_numpy(whole_pair(*runs, "lm_head", {}).candidate).double(), c)
    assert whole_pair(*runs, "model.layers.0.mlp", {}) is None

    sketched = compare(*(record(lambda m=m: m(TOKENS)) for m in (model, half)))
    head = next(layer for layer in sketched.layers if layer.module == "lm_head")
    assert 0 < head.kl <= kl
    assert head.max_abs_lower <= (c - r).abs().max() <= head.max_abs_upper
    assert head.precision["kl"] == head.precision["max_abs_upper"] == "bound"


def test_neighbours_come_from_the_recorded_edges(record):
    model = tiny.llama()
    inputs, consumers = neighbours(record(lambda: model(TOKENS)), "model.layers.1.mlp.gate_proj")
    assert inputs == [Neighbour("model.layers.1.post_attention_layernorm", own_code=False)]
    assert consumers == [Neighbour("model.layers.1.mlp.act_fn", own_code=False)]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda out: out / 0, "nonfinite"),
        (torch.zeros_like, "all_zero"),
        (lambda out: out / out.abs().max() * 40_000, "float16_headroom"),
    ],
)
def test_health_needs_no_baseline(record, change, kind):
    model = tiny.llama()
    baseline = record(lambda: model(TOKENS))
    assert health_findings(baseline) == []
    tiny.alter(model, "model.layers.2.mlp.down_proj", change)
    candidate = record(lambda: model(TOKENS))
    assert "model.layers.2.mlp.down_proj" in [
        f.module for f in health_findings(candidate) if f.kind == kind
    ]
    json.loads(compare(baseline, candidate).model_dump_json(), parse_constant=pytest.fail)


class Windowed(torch.nn.Module):
    """Its activation sees `extra` columns of state, so that its rows are no longer tokens'."""

    def __init__(self):
        super().__init__()
        self.act, self.out, self.extra, self.gain = torch.nn.SiLU(), torch.nn.Linear(96, 96), 0, 1

    def forward(self, x):
        if self.extra and x.shape[1] < 10:
            mixed = self.act(torch.nn.functional.pad(x.mT, (self.extra, 0))).mT[:, self.extra :]
        else:
            mixed = self.act(x)
        return self.out(mixed * (self.gain if x.shape[1] < 10 else 1) + x)


def test_rows_that_the_baseline_could_not_map_excuse_no_fault(record):
    model = tiny.llama()
    windowed = model.model.layers[1].mlp = Windowed()

    def work(extra, gain):
        windowed.extra, windowed.gain = extra, gain
        tiny.in_chunks(model, TOKENS, [11, 5])

    report = compare(record(lambda: work(3, 1)), record(lambda: work(0, 2)))
    assert [culprit.module for culprit in report.culprits] == ["model.layers.1.mlp"]


def test_wrong_positions_of_patches_are_not_the_tables_fault(record):
    model, inputs = tiny.llava()
    tower, pixels = model.model.vision_tower, inputs["pixel_values"]
    path, embeddings = next(
        each for each in tower.named_modules() if each[0].endswith("embeddings")
    )

    def flipped():
        forward, ids = embeddings.forward, embeddings.position_ids

        def wrong(*args, **kwargs):
            embeddings.position_ids = ids.flip(-1)
            try:
                return forward(*args, **kwargs)
            finally:
                embeddings.position_ids = ids

        embeddings.forward = wrong
        tower(pixels)

    report = compare(record(lambda: tower(pixels)), record(flipped))
    assert [culprit.module for culprit in report.culprits] == [path]
