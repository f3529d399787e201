"""The main job on a pretrained model, with the zoo's script unmodified."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from layerdiff_cli import main
from tests.support.servers import Server, wait_for

ZOO = Path(__file__).parents[1] / "zoo"
FAULTY = "model.layers.14.mlp.up_proj"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    runs = {"base": [], "bad": ["--dtype", "bfloat16", "--fault", "dropped_k_tile"]}
    with Server(folder / "server") as running:
        for name, words in runs.items():
            variables = {"ENABLE": "1", "RUN": name, "DIR": str(folder / "agent")}
            environment = {f"LAYERDIFF_{key}": value for key, value in variables.items()}
            command = [sys.executable, ZOO / "run.py", *words]
            subprocess.run(command, env=os.environ | running.env | environment, check=True)
        yield running


@pytest.fixture(scope="module")
def report(server):
    return server.http.get("/api/v1/compare?baseline=base&candidate=bad").json()


def test_the_fault_is_reported_everywhere(server, report, monkeypatch, capsys):
    assert (report["verdict"], report["coverage"]["tokens_compared"]) == ("regression", 56)
    assert [culprit["module"] for culprit in report["culprits"]] == [FAULTY]
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    assert main(["compare", "base", "bad"]) == 1
    assert FAULTY in capsys.readouterr().out
    assert main(["baseline", "set", "base"]) == 0
    (item,) = wait_for(lambda: server.http.get("/api/v1/regressions").json()["items"])
    assert (item["run"], item["culprits"][0]["module"]) == ("bad", FAULTY)


def test_estimates_are_within_12_percent_of_whole_tensors(report, monkeypatch):
    monkeypatch.syspath_prepend(ZOO)
    import run as zoo

    faulty = zoo.load("bfloat16")
    zoo.FAULTS["dropped_k_tile"](faulty, 14)
    ours, theirs = outputs(zoo, faulty), outputs(zoo, zoo.load())
    close = []
    for layer in report["layers"]:
        if layer["module"] in ours:
            candidate, baseline = ours[layer["module"]], theirs[layer["module"]]
            exact = float((candidate - baseline).norm() / baseline.norm())
            close.append(abs(layer["rel_l2"] - exact) <= 0.12 * exact)
    print(f"{sum(close)} of {len(close)} layers are within 12%")
    assert len(close) == len(report["layers"]) > 390
    assert sum(close) >= 0.95 * len(close)


def outputs(zoo, model):
    parts = {}
    for name, module in model.named_modules():

        def keep(module, args, out, name=name):
            main = out if isinstance(out, torch.Tensor) else out[0]
            parts.setdefault(name, []).append(main.double().flatten())

        module.register_forward_hook(keep)
    zoo.serve(model, zoo.token_ids())
    return {name: torch.cat(tensors) for name, tensors in parts.items()}
