"""The same tokens, fed in different ways, must compare cleanly and must still show a fault."""

import pytest
import torch
import torch.nn.functional as F

from layerdiff import dumper
from tests.support import tiny_models as tiny
from tests.support.forked import compare

TOKENS, OTHER = tiny.ids(20), tiny.ids(26, seed=1)
FAULTY = "model.layers.1.self_attn"


def padded(model, side, positions=False):
    pad = (6, 0) if side == "left" else (0, 6)
    mask = torch.cat([torch.ones_like(OTHER), F.pad(torch.ones_like(TOKENS), pad)])
    extra = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if positions else {}
    model(torch.cat([OTHER, F.pad(TOKENS, pad)]), attention_mask=mask, **extra)


def packed(model):
    positions = torch.cat([torch.arange(26), torch.arange(20)])[None]
    model(torch.cat([OTHER, TOKENS], dim=1), position_ids=positions, use_cache=False)


SCHEDULES = {
    "right padding": lambda model: padded(model, "right"),
    "left padding": lambda model: padded(model, "left", positions=True),
    "left padding with shifted positions": lambda model: padded(model, "left"),
    "chunks": lambda model: tiny.in_chunks(model, TOKENS, 7),
    "cached decode": lambda model: tiny.in_chunks(model, TOKENS, [12] + [1] * 8),
    "uncached decode": lambda model: [model(TOKENS[:, :n], use_cache=False) for n in range(17, 21)],
    "packed": packed,
    "warm-up and other requests": lambda model: [model(x) for x in (OTHER * 0, OTHER, TOKENS)],
    "last logits only": lambda model: model(TOKENS, logits_to_keep=1),
}


def blamed(report):
    return [culprit.module for culprit in report.culprits]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_changes_nothing_and_hides_nothing(record, schedule):
    model = tiny.llama()
    baseline = record(lambda: model(TOKENS))
    healthy = record(lambda: SCHEDULES[schedule](model))
    for report in (compare(baseline, healthy), compare(healthy, baseline)):
        assert report.verdict in ("identical", "within_noise"), report.summary
        assert report.coverage.tokens_compared == 20

    tiny.alter(model, FAULTY, lambda out: out * 1.01)
    assert blamed(compare(baseline, record(lambda: SCHEDULES[schedule](model)))) == [FAULTY]


def test_a_rerun_is_identical_even_with_repeated_requests(record):
    model = tiny.llama()

    def work():
        padded(model, "right")
        model.generate(TOKENS, max_new_tokens=4, do_sample=False)

    assert compare(record(work), record(work)).verdict == "identical"


def test_nan_in_padding_rows_is_no_alarm(record):
    model = tiny.llama()
    baseline = record(lambda: model(TOKENS))

    def poison(out):
        out[1, 20:] = torch.nan
        return out

    tiny.alter(model, "model.layers.2.mlp", poison)
    report = compare(baseline, record(lambda: padded(model, "right")))
    assert report.verdict in ("identical", "within_noise")
    assert not [finding for finding in report.health if finding.kind == "nonfinite"]


def test_a_fault_in_one_batch_slot_is_found(record):
    model = tiny.llama()
    baseline = record(lambda: model(TOKENS))
    tiny.alter(
        model, "model.layers.0.mlp", lambda out: out * torch.tensor([1, 1, 1, 1.1]).view(4, 1, 1)
    )
    report = compare(baseline, record(lambda: model(TOKENS.expand(4, -1))))
    assert blamed(report) == ["model.layers.0.mlp"]
    assert report.coverage.tokens_compared == 20


def test_beam_search_matches_its_uncached_self(record):
    model = tiny.llama()
    runs = [
        record(lambda c=cached: model.generate(TOKENS, max_new_tokens=6, num_beams=3, use_cache=c))
        for cached in (False, True)
    ]
    report = compare(*runs)
    assert report.verdict == "within_noise", report.summary
    assert report.coverage.tokens_compared > 30
    assert report.coverage.tokens_candidate_only == 0


@pytest.mark.parametrize("near_tie", [True, False])
def test_a_sampling_split_is_reported(record, near_tie):
    model = tiny.llama()
    with torch.no_grad():
        best, *_, worst = model(TOKENS).logits[0, -1].topk(20).indices
        if near_tie:
            model.lm_head.weight[worst] = model.lm_head.weight[best] * (1 - 2e-6)

    def generate():
        model.generate(TOKENS, max_new_tokens=5, do_sample=False)

    def favour(logits):
        logits[..., worst] *= 1 + 4e-6 if near_tie else 10
        return logits

    baseline = record(generate)
    tiny.alter(model, "lm_head", favour)
    report = compare(baseline, record(generate))
    (split,) = report.coverage.splits
    assert (split.position, split.baseline_token, split.candidate_token) == (20, best, worst)
    assert split.near_tie is near_tie
    assert report.verdict == ("within_noise" if near_tie else "regression")
    assert report.coverage.tokens_compared == 20


def test_an_encoder_matches_whole_sequences_only(record):
    model = tiny.bert()
    baseline = record(lambda: model(TOKENS))
    half = tiny.cast(model, torch.bfloat16)
    assert compare(baseline, record(lambda: padded(half, "right"))).verdict == "within_noise"
    shorter = compare(baseline, record(lambda: model(TOKENS[:, :15])))
    assert shorter.verdict == "inconclusive"
    assert "no shared tokens" in shorter.summary


@pytest.mark.parametrize(
    "faulty",
    ["encoder.block.1.layer.1.DenseReluDense.wi", "decoder.block.0.layer.1.EncDecAttention.v"],
)
def test_an_encoder_decoder_matches_across_generate_and_forward(record, faulty):
    model = tiny.t5()
    made = model.generate(TOKENS, max_new_tokens=8, do_sample=False)[:, :-1]
    baseline = record(lambda: model.generate(TOKENS, max_new_tokens=8, do_sample=False))
    report = compare(baseline, record(lambda: model(TOKENS, decoder_input_ids=made)))
    assert (report.verdict, report.coverage.tokens_compared) == ("within_noise", 28)
    tiny.alter(model, faulty, lambda out: out * 1.05)
    candidate = record(lambda: model.generate(TOKENS, max_new_tokens=8, do_sample=False))
    assert blamed(compare(baseline, candidate)) == [faulty]


def test_images_are_paired_by_content(record):
    model = tiny.vit()
    images = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    baseline = record(lambda: model(images[:3]))
    half = tiny.cast(model, torch.bfloat16)

    def shuffled():
        half(torch.zeros(1, 3, 32, 32, dtype=torch.bfloat16))
        half(images.flip(0).bfloat16())

    assert compare(baseline, record(shuffled)).verdict == "within_noise"
    faulty = next(name for name, _ in half.named_modules() if name.endswith("1.layernorm_after"))
    tiny.alter(half, faulty, lambda out: out * 1.2)
    assert blamed(compare(baseline, record(shuffled))) == [faulty]
    unrelated = compare(baseline, record(lambda: model(images[3:])))
    assert unrelated.verdict == "inconclusive"


def test_bare_dumps_match_by_name_and_context(record):
    def work(broken_layer, label):
        dumper.set_ctx(build=label)
        for step in range(2):
            dumper.step()
            hidden = torch.randn(6, 64, generator=torch.Generator().manual_seed(step))
            for layer in range(4):
                hidden = hidden.roll(1, 1).tanh() * 1.5
                dumper.dump("attn_out", hidden, layer_id=layer)
                hidden = hidden * (2 if layer == broken_layer else 1) + 0.1
                dumper.dump("mlp_out", hidden, layer_id=layer)
                if label == "flushed":
                    dumper.flush()

    baseline = record(lambda: work(None, "a"))
    assert compare(baseline, record(lambda: work(None, "flushed"))).verdict == "identical"
    (culprit,) = compare(baseline, record(lambda: work(2, "b"))).culprits
    assert culprit.module == "mlp_out"
    assert "layer_id=2" in culprit.explanation


def test_an_encoder_called_by_hand_keeps_its_place_in_the_model(record):
    model, target = tiny.t5(), tiny.ids(5, seed=3)
    baseline = record(lambda: model(TOKENS, decoder_input_ids=target))
    by_hand = record(lambda: model(encoder_outputs=model.encoder(TOKENS), decoder_input_ids=target))
    report = compare(baseline, by_hand)
    assert (report.verdict, report.coverage.tokens_compared) == ("identical", 25)


@pytest.mark.parametrize("generates", [False, True])
def test_text_tokens_inherit_an_images_error(record, generates):
    model, inputs = tiny.llava()

    def work():
        model.generate(**inputs, max_new_tokens=3, do_sample=False) if generates else model(
            **inputs
        )

    baseline = record(work)
    tiny.alter(model, "model.multi_modal_projector.linear_2", lambda out: out * 1.05)
    assert blamed(compare(baseline, record(work))) == ["model.multi_modal_projector.linear_2"]
