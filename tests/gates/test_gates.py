import json
import subprocess
import sys

import pytest
import torch

from layerdiff import isolate
from layerdiff.capture.state import git
from tests.support import tiny_models as tiny
from tests.support.synthetic import synthetic_frames

IDS = torch.cat([tiny.ids(24), tiny.ids(24, seed=1)])


def logprobs(model):
    logits = model(IDS).logits.detach().double().log_softmax(-1)
    return logits[:, :-1].gather(2, IDS[:, 1:, None])[..., 0], logits


@pytest.fixture
def runs(record):
    """A trainer's pass, and a rollout in bfloat16. Most next tokens are far from the top."""
    model = tiny.llama()
    half = tiny.cast(model, torch.bfloat16)
    steps = []
    half.register_forward_hook(lambda _, __, out: steps.append(out.logits.detach()))
    theirs, p = record("trainer", model, logprobs)
    record("rollout", half, lambda m: tiny.in_chunks(m, IDS, [16] + [1] * 8))
    q = torch.cat(steps, 1).double().log_softmax(-1)
    return (
        theirs,
        q[:, :-1].gather(2, IDS[:, 1:, None])[..., 0],
        float((p.exp() * (p - q)).sum(-1).mean()),
    )


def test_log_probabilities_are_those_of_whole_logits(runs, layerdiff):
    theirs, ours, kl = runs
    output = json.loads(layerdiff("compare", "trainer", "rollout", "--json").out)["output"]
    exact = {
        "logprob_tokens": 46,
        "logprob_tokens_unknown": 0,
        "logprob_diff_mean": (ours - theirs).abs().mean().item(),
        "logprob_diff_max": (ours - theirs).abs().max().item(),
        "perplexity_baseline": (-theirs.mean()).exp().item(),
        "perplexity_candidate": (-ours.mean()).exp().item(),
    }
    assert {key: output[key] for key in exact} == pytest.approx(exact, rel=1e-3)
    ratios = (ours - theirs)[:, 15:].sum(1).exp().tolist()
    assert [each["ratio"] for each in output["sequences"]] == pytest.approx(ratios, rel=1e-3)
    assert output["kl_mean"] < kl < output["kl_mean_upper"]


def test_a_gate_decides_and_never_passes_on_a_bound(runs, layerdiff):
    def code(*words):
        return layerdiff("compare", "trainer", "rollout", *words).code

    assert code("--max-kl", "0.01", "--min-top1", "50%") == 0
    assert code("--max-kl", "1e-9") == code("--max-logprob-diff", "1e-4") == 1
    assert code("--max-kl", str(runs[2] * 0.99)) == 3
    assert code("--min-top1", "99") == 2
    assert layerdiff("project", "--max-sequence-ratio", "1.00001").code == 0
    assert code() == 1
    assert layerdiff("project", "--clear", "gates").code == 0 == code()


def test_a_thinned_file_is_small_and_still_finds_a_fault(record, layerdiff, tmp_path):
    model = tiny.llama()
    record("golden", model, logprobs)
    record("same", model, logprobs)
    tiny.alter(model, "model.layers.1.mlp.up_proj", lambda out: out * 1.01)
    record("bad", model, logprobs)
    said = layerdiff("export", "golden", "--max-size", "100kB", "-o", "golden.ldrun").err
    assert "of 48 tokens" in said and (tmp_path / "golden.ldrun").stat().st_size <= 102_400
    assert layerdiff("compare", "golden.ldrun", "same").code == 0
    assert layerdiff("export", "bad", "-o", "bad.ldrun").code == 0
    report = json.loads(layerdiff("compare", "golden.ldrun", "bad.ldrun", "--json").out)
    assert [culprit["module"] for culprit in report["culprits"]] == ["model.layers.1.mlp.up_proj"]
    assert report["output"]["logprob_tokens"] == 46
    assert len(json.loads(layerdiff("runs", "--json").out)["items"]) == 3
    assert "already takes" in layerdiff("export", "golden", "--max-size", "1kB").err


def test_a_run_knows_its_commit(record, layerdiff, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    (tmp_path / "file").write_text("one")
    for words in (["init", "-qb", "trunk"], ["add", "file"], [*identity, "commit", "-qm", "one"]):
        subprocess.run(["git", *words], check=True)
    (tmp_path / "file").write_text("two")
    git._state_of.cache_clear()
    record("run", tiny.llama(), logprobs)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)[:8]
    assert f"{head} on trunk, dirty" in layerdiff("runs").out
    assert f"{head} on trunk, dirty" in layerdiff("compare", "run", "run").out


def test_our_own_command_does_not_tell_the_commit(tmp_path, monkeypatch):
    (tmp_path / "checkout" / ".git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(git, "_state_of", lambda folder: folder.name)
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "checkout" / ".venv" / "bin" / "program")])
    run = next(synthetic_frames("run")).run
    monkeypatch.setitem(sys.modules, "layerdiff_cli", object())
    assert git.with_git_state(run).git is None
    monkeypatch.delitem(sys.modules, "layerdiff_cli")
    assert git.with_git_state(run).git == "checkout"


@pytest.mark.slow
def test_the_pytest_plugin(pytester, monkeypatch):
    pytester.makepyfile("""
        import os, pytest, torch

        @pytest.mark.parametrize("seed", [0, 1])
        def test_model(layerdiff_golden, seed):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Embedding(50, 64), torch.nn.Linear(64, 50))
            model[1].bias.data += float(os.environ.get("FAULT", 0))
            with layerdiff_golden(model):
                model(torch.arange(20)[None])
    """)
    pytester.runpytest_subprocess("--layerdiff-update", "-n", "2").assert_outcomes(passed=2)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)
    monkeypatch.setenv("FAULT", "0.1")
    failed = pytester.runpytest_subprocess()
    failed.assert_outcomes(failed=2)
    failed.stdout.fnmatch_lines(["*REGRESSION*", "*1 adds error*"])


def test_a_run_against_itself_or_its_own_export_is_no_pass(record, layerdiff):
    record("nightly", tiny.llama(), logprobs)
    assert layerdiff("baseline", "set", "nightly").code == 0
    assert layerdiff("export", "nightly", "--max-size", "100kB", "-o", "golden.ldrun").code == 0
    assert layerdiff("compare", "nightly").code == 3
    assert layerdiff("compare", "golden.ldrun", "nightly").code == 3


def test_a_launch_that_kept_no_row_does_not_pass_on_an_older_run(record, layerdiff, monkeypatch):
    model = tiny.llama()
    record("good", model, logprobs)
    record("step", model, logprobs)
    monkeypatch.setenv("LAYERDIFF_STEPS", "5-")
    record("step", model, logprobs)
    assert layerdiff("compare", "good", "step").code == 3


def test_isolate_obeys_the_gates_of_the_project(layerdiff):
    model = tiny.llama(num_hidden_layers=1)
    assert layerdiff("project", "--max-logprob-diff", "1e-5", "--max-kl", "1").code == 0
    report = isolate(model, tiny.cast(model, torch.bfloat16), logprobs)
    assert (report.verdict, report.culprits) == ("regression", [])
    assert [gate.status for gate in report.gates] == ["passed", "failed"]
    assert (report.gates[0].precision, report.gates[0].value) == ("exact", report.proof.kl_before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gain", "room", "doubts"),
    [(1, "1GB", []), (1, "300KB", ["tokens_not_grafted"]), (1.12, "1GB", ["steady_gain"])],
)
def test_an_expected_quantization_covers_only_its_tokens_and_its_shape(
    monkeypatch, gain, room, doubts
):
    model = tiny.llama(num_hidden_layers=2)
    quantized = tiny.rounded(model, levels=7)
    tiny.alter(quantized, "model.layers.1.mlp.up_proj", lambda out: out * gain)
    monkeypatch.setenv("LAYERDIFF_FULL_BYTES", room)
    prompts = [tiny.ids(32, seed) for seed in range(4)]
    report = isolate(model, quantized, lambda m: [m(ids) for ids in prompts], "quantization")
    assert [r.code for r in report.reasons if r.kind in ("fault", "doubt")] == doubts
