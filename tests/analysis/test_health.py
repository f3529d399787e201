"""Who made a NaN or an Inf, told from one run."""

import pytest
import torch
from torch import nn

from layerdiff import dumper
from layerdiff_core.format.codec import decode_frame
from layerdiff_server.store.runs.nonfinite import joined, nonfinite_modules
from tests.support import tiny_models as tiny
from tests.support.health import health_findings

TOKENS = tiny.ids(16)
LINEAR = "model.layers.1.mlp.down_proj"


@pytest.fixture
def nonfinite(record):
    def found(work, **variables):
        findings = health_findings(record(work, **variables))
        return {each.module: each.message for each in findings if each.kind == "nonfinite"}

    return found


def low(out):
    return out.index_fill(-1, torch.tensor([5]), -torch.inf)


def in_prefill(out):
    return out * torch.nan if out.shape[1] > 1 else out


@pytest.mark.parametrize(
    "path",
    [
        LINEAR,
        "model.embed_tokens",
        "model.layers.0.self_attn.k_proj",
        "model.layers.1.self_attn",
        "model.layers.1",
        "model.norm",
    ],
)
def test_an_overflow_downwards_is_its_makers(nonfinite, path):
    model = tiny.llama()
    tiny.alter(model, path, low)
    ((module, message),) = nonfinite(lambda: model(TOKENS)).items()
    assert module in (path, f"{path}.o_proj") and "-Inf" in message


@pytest.mark.parametrize("path", ["0", "2"])
def test_an_overflow_downwards_is_named_though_no_nan_follows(nonfinite, path):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))
    tiny.alter(model, path, low)
    assert list(nonfinite(lambda: model(torch.randn(2, 8, 32)))) == [path]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.up(x))


def test_a_projection_that_narrows_is_not_taken_for_a_router(nonfinite):
    model = Residual()
    tiny.alter(model, "down", low)
    assert list(nonfinite(lambda: model(torch.randn(2, 8, 32)))) == ["down"]


class CausalMask(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, x):
        places = torch.arange(x.shape[1])
        distances = (places[:, None] - places).float()
        return (-self.slope * distances).masked_fill(distances < 0, -torch.inf)[None]


class Router(nn.Linear):
    def forward(self, x):
        return low(super().forward(x))


class Masking(nn.Module):
    """It writes -inf wherever models do: a mask, attention scores, router scores and logits."""

    def __init__(self, slope):
        super().__init__()
        self.mask, self.softmax, self.router = CausalMask(slope), nn.Softmax(-1), Router(32, 8)
        self.head, self.log_softmax = nn.Linear(32, 100), nn.LogSoftmax(-1)

    def forward(self, x):
        x = self.softmax(x @ x.mT + self.mask(x)) @ x
        x = x * self.router(x).softmax(-1).amax(-1, keepdim=True)
        return self.log_softmax(low(self.head(x)))


@pytest.mark.parametrize("slope", [0, 0.5])
def test_masks_are_healthy_and_never_stand_in_for_a_later_nan(nonfinite, slope):
    model, x = Masking(slope), torch.randn(1, 12, 32)
    assert nonfinite(lambda: model(x)) == {}
    tiny.alter(model, "head", lambda out: out * torch.nan)
    assert list(nonfinite(lambda: model(x))) == ["head"]


def test_banned_tokens_and_dumped_scores_are_healthy(nonfinite):
    model = tiny.llama()
    tiny.alter(model, "lm_head", low)
    assert nonfinite(lambda: model(TOKENS)) == {}
    assert nonfinite(lambda: dumper.dump("scores", low(torch.randn(4, 16)))) == {}


@pytest.mark.parametrize("steps", ["0-9", "0,3"])
def test_nan_that_is_read_from_the_cache_is_no_second_origin(nonfinite, steps):
    model = tiny.llama()
    tiny.alter(model, LINEAR, in_prefill)
    found = nonfinite(
        lambda: tiny.in_chunks(model, TOKENS, [12, 1, 1, 1, 1]), LAYERDIFF_STEPS=steps
    )
    assert list(found) == [LINEAR]


def test_the_list_of_runs_names_the_origin_alone_though_it_reads_frame_by_frame(record):
    model = tiny.llama()
    tiny.alter(model, LINEAR, in_prefill)
    model.register_forward_pre_hook(lambda *_: dumper.flush())
    run, known = record(lambda: tiny.in_chunks(model, TOKENS, [14, 1, 1])), []
    frames = [decode_frame(run.read_frame(key)) for key in sorted(run.frame_keys())]
    assert sum(bool(frame.passes) for frame in frames) > 1
    for frame in frames:
        known = joined(known, nonfinite_modules(frame))
    assert known == [LINEAR]


def test_a_second_origin_is_found_beside_a_request_with_a_spoiled_cache(nonfinite):
    model, second = tiny.llama(), "model.layers.2.mlp.up_proj"

    def spoil(request, length):
        def change(out):
            out[request] *= torch.nan if out.shape[1] == length else 1
            return out

        return change

    tiny.alter(model, LINEAR, spoil(0, 15))
    tiny.alter(model, second, spoil(1, 1))
    tokens = torch.cat([TOKENS, tiny.ids(16, seed=1)])
    assert list(nonfinite(lambda: tiny.in_chunks(model, tokens, [15, 1]))) == [LINEAR, second]


def test_a_module_that_was_given_nan_did_not_make_it(nonfinite):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    ((module, message),) = nonfinite(lambda: model(torch.full((1, 4, 32), torch.nan))).items()
    assert module == "" and message.startswith("The input of the model already has NaN")


def test_a_decoder_that_is_given_its_encoders_nan_did_not_make_it(nonfinite):
    model = tiny.t5()
    tiny.alter(model, "encoder.final_layer_norm", in_prefill)

    def work():
        model(encoder_outputs=model.get_encoder()(TOKENS), decoder_input_ids=TOKENS[:, :4])

    (module,) = nonfinite(work)
    assert module.endswith("final_layer_norm")


def test_nan_that_leaks_from_padding_is_its_makers(nonfinite):
    model, mask = tiny.llama(), torch.ones(2, 16, dtype=torch.long)
    model.set_attn_implementation("eager")
    mask[1, 12:] = 0
    tiny.alter(model, LINEAR, lambda out: out.masked_fill(mask[..., None] == 0, torch.nan))
    found = nonfinite(lambda: model(TOKENS.expand(2, -1), attention_mask=mask))
    assert list(found) == [LINEAR] and "model.layers.2.self_attn spreads it" in found[LINEAR]
