"""llama.cpp against Hugging Face: healthy files pass, and a port's mistakes are named."""

import json

import pytest
import transformers

from layerdiff_cli import main
from tests.llama_cpp.converting import quantize, spoil_scales
from tests.llama_cpp.running import assert_passes, builds, server_command, with_answers
from tests.support.forked import compare

pytestmark = pytest.mark.slow
sweep = pytest.mark.sweep

PROMPTS = [list(range(5, 45)), list(range(100, 123)), [*range(5, 25), 7, 9, 11]]
FIRST, SECOND = "model.layers.0.", "model.layers.1."


def complete(server):
    return with_answers(PROMPTS, server.complete(PROMPTS, 8))


def embed(server):
    server.http.post("/embedding", json={"content": PROMPTS}).raise_for_status()
    return PROMPTS


@pytest.mark.parametrize(
    ("family", "dtype", "flags", "modules"),
    [
        ("llama", "float32", ["-ub", 16], {"lm_head", f"{SECOND}self_attn.q_proj", SECOND[:-1]}),
        ("mixtral", "float16", [], {f"{FIRST}mlp.gate", f"{FIRST}mlp.experts"}),
        pytest.param("qwen3", "float16", ["-kvu"], {f"{FIRST}self_attn.q_norm"}, marks=sweep),
        pytest.param("qwen2", "float32", [], {f"{FIRST}self_attn.k_proj"}, marks=sweep),
        pytest.param("qwen3_moe", "float32", [], {f"{FIRST}mlp.experts"}, marks=sweep),
        pytest.param("gemma2", "float32", [], {f"{FIRST}pre_feedforward_layernorm"}, marks=sweep),
        pytest.param("llama", "float32", ["-fa", "off"], {FIRST + "mlp"}, marks=sweep),
        pytest.param("llama", "float32", ["-ctk", "q8_0", "-ctv", "q8_0"], {""}, marks=sweep),
    ],
)
def test_a_healthy_conversion_passes(models, served, reference, family, dtype, flags, modules):
    run, texts = served(models.file(family, dtype), complete, "-np", 3, *flags)
    report = assert_passes(reference(models.checkpoint(family), texts), run)
    assert modules <= {layer.module for layer in report.layers}


def test_an_embedding_model_passes(models, served, reference):
    run, texts = served(models.file("bert"), embed, "-np", 3, "--embedding")
    report = assert_passes(reference(models.checkpoint("bert"), texts, transformers.AutoModel), run)
    modules = {layer.module for layer in report.layers}
    assert {"embeddings", "encoder.layer.1.attention.self", "encoder.layer.1.output"} <= modules


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("base", [f"{FIRST}self_attn"]),
        ("order", [f"{FIRST}self_attn.q_proj", f"{FIRST}self_attn.k_proj"]),
        ("epsilon", [f"{FIRST}input_layernorm"]),
        ("swap", [f"{SECOND}mlp.gate_proj", f"{SECOND}mlp.up_proj"]),
    ],
)
def test_a_mistake_in_the_conversion_is_named(models, served, reference, mistake, named):
    run, texts = served(models.file(mistake=mistake), complete)
    report = compare(reference(models.checkpoint(), texts), run)
    culprits = [culprit.module for culprit in report.culprits]
    assert (report.verdict, culprits[: len(named)]) == ("regression", named)
    # The same mistake is in the second layer too.
    assert {each.rpartition(".")[2] for each in culprits} <= {n.rpartition(".")[2] for n in named}


@pytest.fixture
def replayed(served, monkeypatch, capsys):
    """Serves a file, and compares that with `layerdiff replay`."""

    def run(file, *options):
        recorded, _ = served(file, complete)
        monkeypatch.setenv("LAYERDIFF_DIR", str(next(iter(recorded.paths.values())).parents[2]))
        name = recorded.info.name
        assert main(["replay", name, *map(str, options)]) == 0
        capsys.readouterr()
        main(["compare", f"{name}-replay", name, "--json"])
        report = json.loads(capsys.readouterr().out)
        return report["verdict"], [culprit["module"] for culprit in report["culprits"]]

    return run


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "Q4_K_M"),
        pytest.param("llama3", "Q8_0", marks=sweep),
        pytest.param("mixtral", "Q8_0", marks=sweep),
        pytest.param("qwen3", "Q4_K_M", marks=sweep),
    ],
)
def test_a_quantized_file_passes_against_its_own_weights(models, programs, replayed, family, kind):
    """Its conversion is wrong, but only the engine is judged."""
    file = models.file(family, mistake="epsilon")
    assert replayed(quantize(programs, file, kind)) == ("within_noise", [])


def test_spoiled_scales_are_named_against_the_checkpoint(models, programs, replayed):
    file = spoil_scales(quantize(programs, models.file(), "Q8_0"), "blk.1.ffn_down.weight", 1.05)
    found = replayed(file, "--model", models.checkpoint())
    assert found == ("regression", [f"{SECOND}mlp.down_proj"])


@sweep
@pytest.mark.parametrize("kind", ["Q2_K", "Q4_0", "IQ4_NL", "Q6_K"])
def test_honest_quantization_passes_against_the_checkpoint(models, programs, replayed, kind):
    file = quantize(programs, models.file(), kind)
    assert replayed(file, "--model", models.checkpoint()) == ("within_noise", [])


def test_check_starts_the_server_and_passes_it(models, programs, capsys):
    command = server_command(programs, quantize(programs, models.file(), "Q4_K_M"), "-ub", 64)
    options = ["--model", str(models.checkpoint()), "--context", "128", "--json"]
    code = main(["check", *options, "--", *command])
    report = json.loads(capsys.readouterr().out)
    assert (code, report["verdict"]) == (0, "within_noise"), report["summary"]
    seen = {each["name"] for each in report["conditions"] if each["tokens"]}
    assert {"decode", "batch_of_4", "cache_hit", "later_chunk"} <= seen


@sweep
def test_check_finds_another_chat_template(models, programs, capsys):
    command = server_command(programs, models.file(mistake="template"))
    code = main(
        ["check", "--model", str(models.checkpoint()), "--context", "64", "--json", "--", *command]
    )
    reasons = json.loads(capsys.readouterr().out)["reasons"]
    assert (code, [n["code"] for n in reasons if n["kind"] == "fault"]) == (1, ["prompt_tokens"])


@sweep
@pytest.mark.parametrize("family", ["llama", "mixtral", "bert"])
def test_the_oldest_build_agrees_with_the_newest(models, served, family):
    if len(builds()) < 2:
        pytest.skip("LLAMA_CPP_BUILDS names only one build.")
    work, flags = (embed, ["--embedding"]) if family == "bert" else (complete, [])
    new, old = (served(models.file(family), work, *flags, build=builds()[n])[0] for n in (0, -1))
    assert compare(old, new).verdict in ("identical", "within_noise")
