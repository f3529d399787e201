"""Tokens keep their names through slots, micro-batches and the cache, and settings are obeyed."""

import subprocess

import numpy as np
import pytest

from layerdiff.capture.state.sampling import is_sampled
from layerdiff_core.format.whole import whole_tensors
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TokenFlag
from tests.llama_cpp.converting import write_adapter
from tests.llama_cpp.running import (
    LAYERDIFF,
    assert_passes,
    environment,
    events_of,
    passes_of,
    with_answers,
)
from tests.support.forked import SpooledRun

pytestmark = pytest.mark.slow

LONG, OTHER = list(range(10, 60)), list(range(200, 240))


def test_a_trimmed_prompt_and_one_restored_from_the_prompt_cache(models, served, reference):
    prompts = [LONG, [*LONG[:30], 3, 4], OTHER, [*LONG[:30], 3, 4, 5, 6], OTHER]

    def work(server):
        return with_answers(prompts, [server.complete(prompt)[0] for prompt in prompts])

    run, texts = served(models.file(), work, "-np", 1)
    assert_passes(reference(models.checkpoint(), texts), run)
    firsts = {item.requests[0]: item.schedule for item in reversed(passes_of(run))}
    assert [each.cached[0] for each in reversed(firsts.values())][:4] == [0, 30, 0, 32]
    assert {tuple(LONG[:30]), (*LONG[:30], 3, 4)} <= {n.cached_ids.get(0) for n in firsts.values()}


@pytest.mark.sweep
def test_tokens_after_a_context_shift_match_no_plain_prefix(models, served, reference):
    def work(server):
        return with_answers([LONG * 5], server.complete(LONG * 5, 20))

    run, [text] = served(models.file(), work, "-np", 1, "-c", 256, "--context-shift")
    names = np.concatenate([item.tokens["name"] for item in passes_of(run)]).tolist()
    plain = len(set(names) & set(chain_names(seed_name(), text)))
    assert 250 < plain <= 256 < len(set(names)) == len(text)
    assert_passes(reference(models.checkpoint(), [text]), run, plain)


@pytest.mark.parametrize(
    ("program", "flags", "sequences"),
    [
        ("llama-simple", ["-n", "6", "Hello there"], 1),
        ("llama-batched", ["-n", "16", "-np", "3", "-kvu", "-t", "1", "-p", "Hello there"], 3),
    ],
    ids=["implied positions", "shared prompt"],
)
def test_other_programs(models, programs, stores, reference, program, flags, sequences):
    store, command = next(stores), [programs / program, "-m", models.file(), *flags]
    done = subprocess.run(
        [*LAYERDIFF, "run", "--", *command], env=environment(store), capture_output=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    run, texts = SpooledRun(store), {0: []}
    for token in np.concatenate([item.tokens for item in passes_of(run)]):
        texts[token["name"]] = [*texts[token["previous"]], int(token["id"])]
    longest = [ids for ids in texts.values() if not any(ids == n[:-1] for n in texts.values() if n)]
    assert_passes(reference(models.checkpoint(), longest), run)
    assert max(item.schedule.batch_size for item in passes_of(run)) == sequences


def test_modules_steps_and_whole_tensors(models, served):
    variables = {"INCLUDE": "*.mlp.*", "EXCLUDE": "*up_proj", "FULL": "*.0.*down_proj"}
    run, _ = served(models.file(), lambda s: s.complete(LONG, 8), STEPS="0,2-3", **variables)
    passes = passes_of(run)
    assert [item.step for item in passes] == [0, 2, 3]
    assert [bool(item.tokens["flags"][0] & TokenFlag.DECODE) for item in passes] == [0, 1, 1]
    for item in passes:
        calls = {call.module: call for call in item.layout.calls}
        assert set(calls) == {
            f"model.layers.{n}.mlp.{m}_proj" for n in "01" for m in ("gate", "down")
        }
        tensor = calls["model.layers.0.mlp.down_proj"].outputs[0][1]
        norms = np.linalg.norm(whole_tensors(item)[tensor], axis=1)
        np.testing.assert_allclose(norms, item.rows_of(tensor)[0]["norm"], rtol=1e-5)
    assert events_of(run, "loss") == []


def test_only_sampled_requests_are_stored(models, served, reference):
    prompts = [list(range(start, start + 12)) for start in range(10, 200, 20)]

    def work(server):
        answers = server.complete(prompts[:6]) + [server.complete(p)[0] for p in prompts[6:]]
        return with_answers(prompts, answers)

    run, texts = served(models.file(), work, "-np", 3, SAMPLE="40%")
    wanted = [text for text in texts if is_sampled(text[:12], 0.4)]
    assert 1 < len(wanted) < 9
    stored = np.concatenate([item.tokens["name"] for item in passes_of(run)]).tolist()
    assert sorted(stored) == sorted(n for text in wanted for n in chain_names(seed_name(), text))
    assert_passes(reference(models.checkpoint(), wanted), run)


@pytest.mark.sweep
def test_an_adapter_is_part_of_its_module_and_of_its_tokens_names(models, served, tmp_path):
    added = write_adapter(tmp_path / "style.gguf", "blk.0.attn_v.weight", (128, 256))

    def work(server):
        for scale in (0, 1):
            server.complete(LONG, 1, lora=[{"id": 0, "scale": scale}])

    module = "model.layers.0.self_attn.v_proj"
    run, _ = served(models.file(), work, "--lora", tmp_path / "style.gguf", FULL=module)
    plain, adapted = passes_of(run)
    assert plain.tokens["name"].tolist() == chain_names(seed_name(), LONG)
    assert adapted.tokens["name"].tolist() == chain_names(seed_name("lora", "style"), LONG)
    kept = [whole_tensors(item) for item in (plain, adapted)]
    (given, before), (_, after) = ([whole[index] for index in sorted(whole)] for whole in kept)
    np.testing.assert_allclose(after - before, given @ added.T, atol=1e-4)


@pytest.mark.sweep
def test_a_draft_model_and_its_rejected_tokens(models, served):
    flags = ["-np", 1, "-md", models.file(mistake="base"), "--spec-draft-p-min", 0]
    flags += ["--spec-type", "draft-simple"]

    def work(server):
        body = {"prompt": LONG, "n_predict": 24, "temperature": 0, "return_tokens": True}
        return server.http.post("/completion", json=body).raise_for_status().json()["tokens"]

    run, answer = served(models.file(), work, *flags)
    passes = passes_of(run)
    assert {item.root for item in passes} == {"LlamaForCausalLM", "LlamaForCausalLM#2"}
    target = [item for item in passes if item.root == "LlamaForCausalLM"]
    assert len({item.requests for item in target}) == 1 < max(len(n.tokens) for n in target[1:])
    names = np.concatenate([item.tokens["name"] for item in target]).tolist()
    assert set(chain_names(seed_name(), LONG + answer[:-1])) < set(names)


@pytest.mark.sweep
def test_a_slot_that_is_saved_to_a_file_and_restored(models, served, reference, tmp_path):
    def work(server):
        texts = with_answers([LONG], server.complete(LONG, id_slot=0))
        for slot, action in ((0, "save"), (0, "erase"), (1, "restore")):
            route = f"/slots/{slot}?action={action}"
            server.http.post(route, json={"filename": "slot"}).raise_for_status()
        return texts + with_answers([LONG + OTHER], server.complete(LONG + OTHER, id_slot=1))

    run, texts = served(models.file(), work, "-np", 2, "--slot-save-path", tmp_path)
    assert_passes(reference(models.checkpoint(), texts), run)
    assert (passes_of(run)[-1].schedule.slots, passes_of(run)[-1].schedule.cached) == ((1,), (50,))
