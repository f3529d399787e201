"""`check` on the real `transformers serve`, with a tiny model."""

import json
import shutil
import socket
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

from layerdiff_cli import main
from layerdiff_client import Client
from tests.engines.serving import OFFLINE_AND_SMALL
from tests.engines.tiny import save_tiny

BATCHING = ["--continuous-batching", "--cb-num-blocks", 128, "--cb-block-size", 32]
BATCHING += ["--cb-max-batch-tokens", 96]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    for name, value in (OFFLINE_AND_SMALL | {"LAYERDIFF_DIR": str(tmp_path / "store")}).items():
        monkeypatch.setenv(name, value)

    def run(served, flags, *own):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        engine = [Path(sys.executable).with_name("transformers"), "serve", served, *flags]
        engine += ["--device", "cpu", "--host", "127.0.0.1", "--port", port]
        code = main(["check", "--json", "--context", "160", *map(str, [*own, "--", *engine])])
        shown = capsys.readouterr()
        assert shown.out, shown.err
        return code, json.loads(shown.out)

    return run


@pytest.mark.slow
def test_a_healthy_engine_passes_and_its_report_is_stored(check, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('"Où est la gare ?"\n{"messages": [{"role": "user", "content": "Hi"}]}\n')
    code, report = check(save_tiny(tmp_path / "model"), BATCHING, "--prompts", prompts)
    assert (code, report["verdict"]) == (0, "within_noise"), report["summary"]
    assert report["floor"]["source"] == "noise_run"
    seen = {each["name"]: each["tokens"] for each in report["conditions"]}
    for name in ("alone", "batch_of_4", "decode", "later_chunk", "cache_hit", "long_context_128"):
        assert seen[name] > 0, name
    assert seen["long_context_256"] == 0
    with Client() as client:
        runs = {run.name: run.state for run in client.runs()}
        assert runs == dict.fromkeys(["check", "check-replay", "check-replay-noise"], "finished")
        assert b'"check"' in client.rest.read("GET", "/reports")


@pytest.mark.sweep
def test_an_added_start_token_is_found_with_no_module_at_fault(check, tmp_path):
    model = save_tiny(tmp_path / "model")
    served = shutil.copytree(model, tmp_path / "served")
    for folder, template in ((model, "<end> $A"), (served, "<end> <end> $A")):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.post_processor = processors.TemplateProcessing(template, None, [("<end>", 0)])
        tokenizer.save(str(folder / "tokenizer.json"))
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"bos_token": "<end>"}))
    code, report = check(served, [], "--model", model)
    assert (code, report["culprits"]) == (1, [])
    assert [each["code"] for each in report["reasons"] if each["kind"] != "agrees"][-1:] == [
        "prompt_tokens"
    ]
    assert "start token (id 0) is doubled" in report["summary"]
    assert not [each for each in report["reasons"] if each["code"] == "requests_unrecorded"]
    assert report["reproduction"]["command"].startswith("curl ")
