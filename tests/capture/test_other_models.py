"""Encoders, encoder-decoders, models with no ids, and plain modules."""

import pytest
import torch
import transformers as hf
from torch import nn

from layerdiff_core.format.whole import whole_tensors
from layerdiff_core.records import TokenFlag
from tests.support.matching import ids, shared_tokens

TEXT, OTHER = ids(10), ids(10, seed=1)


def right_padded(first, second):
    batch = torch.cat([nn.functional.pad(first, (0, second.shape[1] - first.shape[1])), second])
    return {"input_ids": batch, "attention_mask": (batch != 0).long()}


def test_an_encoder_matches_whole_sequences_only(record, bert):
    baseline = record(lambda: bert(TEXT), bert)
    counts = shared_tokens(baseline, record(lambda: bert(**right_padded(TEXT, ids(13))), bert))
    assert counts["bert.encoder.layer.1.output"] == 10
    assert counts["bert.pooler"] == counts["classifier"] == counts[""] == 1
    assert (baseline.passes[0].tokens["flags"] == TokenFlag.BIDIRECTIONAL).all()

    def others():
        bert(TEXT[:, :9])
        bert(TEXT, token_type_ids=torch.ones_like(TEXT))

    assert set(shared_tokens(baseline, record(others, bert)).values()) == {0}


@pytest.mark.parametrize("new_tokens", [5, 10], ids=["shorter", "as long as the source"])
@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_decoder_matches_generate_with_one_joint_pass(record, t5, beams, new_tokens):
    made = []
    fed = right_padded(TEXT, ids(13))
    options = {"max_new_tokens": new_tokens, "num_beams": beams}
    candidate = record(lambda: made.append(t5.generate(**fed, **options)))
    baseline = record(lambda: t5(TEXT, labels=made[0][:1, 1:].contiguous()))
    assert {item.root for item in candidate.passes} == {"T5ForConditionalGeneration"}
    counts = shared_tokens(baseline, candidate)
    cross = "decoder.block.1.layer.1.EncDecAttention"
    assert counts["encoder.final_layer_norm"] == counts[f"{cross}.k"] == 10
    assert counts["lm_head"] == counts[f"{cross}.q"] == counts[cross] == counts[""] == new_tokens


def test_a_decoder_is_named_by_its_source(record, t5):
    baseline = record(lambda: t5(TEXT, decoder_input_ids=TEXT), t5)
    candidate = record(lambda: t5(OTHER, decoder_input_ids=TEXT), t5)
    assert shared_tokens(baseline, candidate)["lm_head"] == 0
    assert not baseline.rows("encoder.block.0").keys() & baseline.rows("decoder.block.0").keys()


def test_samples_have_one_set_of_names_and_differ_in_their_conditions(record, vit):
    images = torch.randn(3, 3, 16, 16)
    (batch,) = record(lambda: vit(images), vit).passes
    alone = record(lambda: vit(images[2:]), vit)
    assert all(tensor.axis >= 0 for tensor in batch.layout.tensors)
    assert (batch.tokens["flags"] == TokenFlag.ANONYMOUS).all()
    assert set(batch.tokens["name"]) == set(alone.passes[0].tokens["name"])
    assert (batch.conditions == alone.passes[0].conditions).all(axis=1).tolist() == [0, 0, 1]
    assert len(alone.rows("vit.layernorm")) == 17


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gate = nn.Embedding(120, 64), nn.Linear(64, 40)
        self.experts = nn.ModuleList(Expert() for _ in range(2))
        self.head = nn.Linear(64, 120)

    def forward(self, tokens):
        hidden = self.embed(tokens).cumsum(1).flatten(0, 1)
        return self.head(self.mix(hidden)).unflatten(0, tokens.shape)

    def mix(self, hidden):
        scores, result = self.gate(hidden), torch.zeros_like(hidden)
        # One expert gets some rows, and the other gets all of them in another order.
        chosen = [scores[:, 0].gt(0).nonzero()[:, 0], scores[:, 1].argsort()]
        for expert, rows in zip(self.experts, chosen, strict=True):
            result[rows] += expert(hidden[rows])
        return result


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 48), nn.Linear(48, 64)

    def forward(self, rows):
        return self.down(self.up(rows).square())


def test_rows_gathered_for_experts_keep_their_tokens(record):
    torch.manual_seed(0)
    model = Mixture()
    baseline = record(lambda: model(TEXT), model)
    candidate = record(lambda: [model(torch.cat(b)) for b in [(OTHER, TEXT, TEXT)] * 2], model)
    counts = shared_tokens(baseline, candidate)
    assert 0 < counts["experts.0.down"] == len(baseline.rows("experts.0")) < 10
    assert counts["experts.1.down"] == counts["head"] == 10
    ((item, gate),) = baseline.calls("gate")
    assert whole_tensors(item)[gate.outputs[0][1]].shape == (10, 40)
    assert [t.width for t in item.layout.tensors if t.logits] == [120]


class Decoder(nn.Module):
    """A row depends on all tokens before it."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(120, 40), nn.Linear(40, 120)

    def run(self, tokens, before):
        hidden = torch.cat([*before, self.embed(tokens)], 1)
        return self.head(hidden.cumsum(1)[:, -tokens.shape[1] :]), hidden


class Returning(Decoder):
    def forward(self, tokens, layers=None):
        logits, hidden = self.run(tokens, layers or [])
        return logits, [hidden]


class Filling(Decoder):
    def forward(self, tokens, kv_cache):
        logits, hidden = self.run(tokens, kv_cache)
        kv_cache[:] = [hidden]
        return logits


class Positioned(Decoder):
    cache = torch.zeros(1, 0, 40)

    def forward(self, tokens, start_pos):
        logits, self.cache = self.run(tokens, [self.cache[:, :start_pos]])
        return logits


class Hiding(Decoder):
    def __init__(self):
        super().__init__()
        self.cache = []

    def forward(self, tokens):
        logits, hidden = self.run(tokens, self.cache)
        self.cache = [hidden]
        return logits


def serve(model, text, sizes):
    state, start = [], 0
    if isinstance(model, Hiding):
        model.cache = []
    for chunk in text.split(sizes, 1):
        if isinstance(model, Returning):
            state = model(chunk, state)[1]
        else:
            model(chunk, *{Filling: [state], Positioned: [start], Hiding: []}[type(model)])
        start += chunk.shape[1]


@pytest.mark.parametrize("cls", [Returning, Filling, Positioned, Hiding])
def test_a_plain_module_with_its_own_cache_is_followed(record, cls):
    model = cls()
    baseline = record(lambda: serve(model, TEXT, 10), model)
    candidate = record(lambda: [serve(model, text, [4, 4, 1, 1]) for text in (OTHER, TEXT)], model)
    assert shared_tokens(baseline, candidate)["head"] == 10


def test_decoding_from_an_unseen_cache_matches_only_the_same_history(record):
    class Unseen(Decoder):
        def forward(self, tokens):
            logits, hidden = self.run(tokens, self.so_far)
            self.so_far = [hidden]
            return logits

    def run(text):
        torch.manual_seed(0)
        model = Unseen()
        model.so_far = []
        return record(lambda: [model(chunk) for chunk in text.split([7, 1, 1, 1], 1)], model)

    assert shared_tokens(run(TEXT), run(TEXT))["head"] == 10
    assert shared_tokens(run(TEXT), run(torch.cat([OTHER[:, :7], TEXT[:, 7:]], 1)))["head"] == 0
    assert shared_tokens(run(TEXT), run(TEXT.roll(-7, 1)))["head"] == 0


def test_two_models_of_one_class_are_two_roots(record):
    target, draft = Returning(), Returning()
    run = record(lambda: [model(TEXT) for model in (target, draft, target)])
    assert [item.root for item in run.passes] == ["Returning", "Returning#2", "Returning"]
    assert [event.root for event in run.events("model")] == ["Returning", "Returning#2"]


class Captioner(Decoder):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(12, 40), nn.Tanh())

    def forward(self, tokens, cache=None, image=None):
        logits, hidden = self.run(tokens, cache or [self.tower(image)])
        return logits, [hidden]


def test_an_image_conditions_the_text_through_its_decode_steps(record):
    model, image = Captioner(), torch.randn(1, 5, 12)
    baseline = record(lambda: model(TEXT, image=image), model)
    candidate = record(lambda: model(TEXT[:, 9:], model(TEXT[:, :9], image=image)[1]), model)
    counts = shared_tokens(baseline, candidate)
    assert (counts["head"], counts["tower.1"]) == (10, 5)
    assert baseline.passes[0].conditions.any() and len(candidate.passes) == 2
    assert all(
        (item.conditions == baseline.passes[0].conditions).all() for item in candidate.passes
    )


def test_audio_conditions_a_decoder_however_its_encoder_is_run(record):
    sizes = {"vocab_size": 120, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 20}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 48}
    config = hf.WhisperConfig(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    model, audio = hf.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 8, 40)

    def stepwise():
        encoded, cache = model.get_encoder()(audio), None
        for token in TEXT.split(1, dim=1):
            cache = model(encoder_outputs=encoded, decoder_input_ids=token, cache=cache).cache

    baseline = record(lambda: model(audio, decoder_input_ids=TEXT), model)
    candidate = record(stepwise, model)
    counts = shared_tokens(baseline, candidate)
    assert counts["model.decoder.embed_tokens"] == counts["proj_out"] == 10
    assert counts["model.decoder.layers.0.encoder_attn.k_proj"] == 20
    assert (candidate.passes[-1].conditions == baseline.passes[0].conditions).all()


def test_training_is_unchanged_and_recomputed_layers_are_not_passes(record, llama):
    llama.train().requires_grad_().activation_checkpointing_enable()

    def gradient():
        llama.zero_grad()
        llama(TEXT, labels=TEXT, use_cache=False).loss.backward()
        return llama.model.embed_tokens.weight.grad

    expected, found = gradient(), []
    run = record(lambda: found.append(gradient()), llama)
    assert torch.equal(found[0], expected)
    assert len(run.passes) == 1 and not run.events("loss")


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("mask", lambda real: real),
        ("padding_mask", lambda real: ~real),
        ("src_key_padding_mask", lambda real: ~real),
        ("attention_mask", lambda real: real.float().log()),
    ],
)
def test_a_plain_modules_padding_mask_is_read_in_either_sense(record, name, encode):
    class Masked(Decoder):
        def forward(self, tokens, **_):
            return self.embed(tokens)

    model, batch = Masked(), right_padded(TEXT, ids(13))["input_ids"]
    (item,) = record(lambda: model(batch, **{name: encode(batch != 0)}), model).passes
    assert (item.tokens["flags"] & TokenFlag.PADDING != 0).tolist() == (
        batch == 0
    ).flatten().tolist()
