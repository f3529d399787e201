"""Thinning, whole tensors and the queue: what is left out is bounded, consistent and counted."""

import numpy as np
import pytest
import torch
from torch import nn

from layerdiff.capture.stream import writer
from layerdiff.capture.trace import tape
from layerdiff_core.format.whole import whole_tensors
from layerdiff_core.records import TokenFlag
from tests.support.matching import ids, shared_tokens

TEXT = ids(60)
DOWN = "model.layers.0.mlp.down_proj"


def kept(run):
    tokens = np.concatenate([item.tokens for item in run.passes])
    return set(tokens["name"][tokens["flags"] & TokenFlag.THINNED == 0].tolist())


def poison(model, token):
    def hook(module, args, output):
        output[:, token] = torch.nan

    model.get_submodule(DOWN).register_forward_hook(hook)


@pytest.mark.parametrize("chunk_rows", [tape.CHUNK_ROWS, 200], ids=["at once", "in chunks"])
def test_a_long_pass_keeps_its_budget_and_the_same_tokens(record, llama, monkeypatch, chunk_rows):
    whole = record(lambda: llama(TEXT), llama)
    monkeypatch.setattr(tape, "CHUNK_ROWS", chunk_rows)
    assert (
        record(lambda: llama(TEXT), llama).passes[0].rows.tobytes()
        == whole.passes[0].rows.tobytes()
    )
    thin = record(lambda: llama(TEXT), llama, PASS_TOKENS=20, FULL=DOWN)
    thinner = record(lambda: llama(TEXT, logits_to_keep=1), llama, PASS_TOKENS=10)
    assert set(shared_tokens(whole, thin).values()) == {20}
    assert len(kept(thinner)) == 10 and kept(thinner) < kept(thin)
    assert shared_tokens(whole, thinner)["lm_head"] == 1
    ((item, call),) = thin.calls(DOWN)
    norms = np.linalg.norm(whole_tensors(item)[call.outputs[0][1]], axis=1)
    np.testing.assert_allclose(norms, item.rows_of(call.outputs[0][1])[0]["norm"], rtol=1e-5)
    assert len(item.top) == 20


def test_one_in_n_keeps_the_same_tokens_under_any_schedule(record, llama):
    def decode():
        cache = None
        for chunk in TEXT.split([50, *[1] * 10], dim=1):
            cache = llama(chunk, cache=cache, use_cache=True).cache

    first, second = record(lambda: llama(TEXT), llama, THIN=4), record(decode, llama, THIN=4)
    assert kept(first) == kept(second) == first.rows(DOWN).keys() == second.rows(DOWN).keys()
    assert 5 < len(kept(first)) < 30


def test_a_thinned_row_is_still_watched_for_nan(record, llama):
    tokens = record(lambda: llama(TEXT), llama, PASS_TOKENS=5).passes[0].tokens
    token = np.flatnonzero(tokens["flags"] & TokenFlag.THINNED)[7]
    poison(llama, token)
    rows = record(lambda: llama(TEXT), llama, PASS_TOKENS=5).rows(DOWN)
    assert len(rows) == 6
    assert rows[int(tokens["name"][token])][0]["nan"] == 64


def test_chosen_modules_keep_inputs_and_outputs_whole(record, llama):
    seen, llama = [], llama.bfloat16()
    llama.get_submodule(DOWN).register_forward_hook(lambda _, args, out: seen.extend([*args, out]))
    ((item, call),) = record(lambda: llama(TEXT), llama, FULL=DOWN).calls(DOWN)
    tensors = whole_tensors(item)
    assert sorted(tensors) == [call.inputs[0][1], call.outputs[0][1]]
    for index, expected in zip(sorted(tensors), seen, strict=True):
        assert (tensors[index] == expected[0].float().numpy()).all()


def test_whole_tensors_stop_at_their_budget_and_the_rest_are_counted(record):
    model = nn.Linear(100, 100)
    run = record(
        lambda: [model(torch.randn(1, 100)) for _ in range(4)], model, FULL=1, FULL_BYTES=1700
    )
    assert sum(len(whole_tensors(item)) for item in run.passes) == 4
    assert sum(event.whole_tensors for event in run.events("loss")) == 4
    assert len(run.passes) == 4


def test_the_first_nan_keeps_the_module_that_made_it(record, llama):
    def work():
        llama(TEXT)
        poison(llama, 3)
        llama(TEXT)
        llama(TEXT)

    run = record(work, llama, FULL_ON_NAN=1)
    assert [bool(item.whole) for item in run.passes] == [False, True, False]
    item, call = run.calls(DOWN)[1]
    tensors = whole_tensors(item)
    assert tensors.keys() == {call.inputs[0][1], call.outputs[0][1]}
    assert np.isfinite(tensors[call.inputs[0][1]]).all()
    assert np.isnan(tensors[call.outputs[0][1]][3]).all()


def test_a_full_queue_drops_and_counts_and_names_stay_right(record, llama, capsys):
    def work():
        with writer.current()._working:  # as if the disk had stalled
            cache = None
            for chunk in TEXT[:, :50].split(5, dim=1):
                cache = llama(chunk, cache=cache, use_cache=True).cache
        writer.flush(0)
        llama(TEXT[:, 50:], cache=cache)

    run = record(work, llama, QUEUE_BYTES=300_000)
    dropped = sum(event.passes for event in run.events("loss"))
    assert 0 < dropped == 11 - len(run.passes)
    assert "LAYERDIFF_QUEUE_BYTES" in capsys.readouterr().err
    whole = record(lambda: llama(TEXT), llama).passes[0]
    assert (run.passes[-1].tokens["name"] == whole.tokens["name"][50:]).all()
