"""The privacy key holds on every path that writes a run, and what is written is private."""

import copy
import os
import stat
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from layerdiff import Recorder, isolate, shadow
from layerdiff.tools.pytest_plugin import Golden
from layerdiff_client import Client
from layerdiff_core.config import settings
from layerdiff_core.format import archive
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_server.store.store import Store
from tests.isolation.conftest import fresh_agent  # noqa: F401
from tests.support import tiny_models as tiny

KEY = "0123456789abcdef" * 4
IDS = tiny.ids(32)
NAMES = set(chain_names(seed_name(), IDS[0].tolist()))


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 64))


def record(name, **options):
    with Recorder(run=name, full="*", **options).recording(module := model()):
        module(IDS)


def in_file(path):
    with open(path, "rb") as file:
        return list(map(decode_frame, archive.read_archive(file)[1]))


def stored(name):
    with Client() as client:
        return list(client.frames(name))


def reveals(frames):
    passes = [item for frame in frames for item in frame.passes]
    assert passes
    ids = {n for item in passes for n in item.tokens["id"].tolist()}
    names = {n for item in passes for n in item.tokens["name"].tolist()}
    names |= {n for frame in frames for e in frame.events for n in getattr(e, "tokens", ())}
    return bool(ids & {*IDS[0].tolist()} or names & NAMES or any(item.whole for item in passes))


def test_a_run_recorded_without_the_key_is_hashed_when_it_moves(layerdiff, monkeypatch, request):
    record("plain")
    layerdiff("export", "plain", "--output", "plain.ldrun")
    np.savez("arrays.npz", input_ids=IDS, hidden=np.ones((1, 32, 40)))
    assert reveals(in_file("plain.ldrun"))
    monkeypatch.setenv("LAYERDIFF_PRIVACY_KEY", KEY)
    for flags in ([], ["--max-size", "12KB"]):
        assert layerdiff("export", "plain", "--output", "hidden.ldrun", *flags).code == 0
        assert not reveals(in_file("hidden.ldrun"))
    record("keyed")
    # Hashing a run later, or twice, gives the hashes that the agent gives.
    layerdiff("export", "keyed", "--output", "keyed.ldrun")
    assert layerdiff("compare", "plain.ldrun", "keyed.ldrun").code == 0
    with monkeypatch.context() as other:
        other.setenv("LAYERDIFF_DIR", "other")
        for name in ("plain.ldrun", "arrays.npz"):
            assert layerdiff("import", name, "--run", "in").code == 0
            assert not reveals(stored("in"))
    request.getfixturevalue("project")
    monkeypatch.delenv("LAYERDIFF_PROJECT")
    assert layerdiff("upload").code == 0
    assert not reveals(stored("plain"))


def test_isolate_stores_hashes_and_no_reproducer(monkeypatch):
    monkeypatch.setenv("LAYERDIFF_PRIVACY_KEY", KEY)
    candidate = copy.deepcopy(baseline := model())
    candidate[1].weight.data *= 1.1
    report = isolate(baseline, candidate, lambda module: module(IDS))
    assert [culprit.module for culprit in report.culprits] == ["1"]
    assert not reveals(stored("isolate-baseline") + stored("isolate-candidate"))
    assert not (settings.store_dir() / "reproducers").exists()


def test_a_golden_file_holds_hashes_and_still_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERDIFF_PRIVACY_KEY", KEY)
    module, path = model(), tmp_path / "golden.ldrun"
    for updates in (True, False):
        golden = Golden(tmp_path / "test_x.py", "test_x.py::test", updates)
        with golden(module, path):
            module(IDS)
    assert golden.report.verdict == "identical" and not reveals(in_file(path))


@pytest.mark.parametrize("empty", ["", " ", '""'])
def test_an_empty_key_writes_no_run_and_says_why(layerdiff, monkeypatch, capsys, empty):
    np.savez("arrays.npz", input_ids=IDS, hidden=np.ones((1, 32, 40)))
    monkeypatch.setenv("LAYERDIFF_PRIVACY_KEY", empty)
    record("run")
    assert "PRIVACY_KEY is set but empty" in capsys.readouterr().err
    assert not settings.store_dir().exists()
    refused = layerdiff("import", "arrays.npz")
    assert refused.code == 2 and "PRIVACY_KEY is set but empty" in refused.err
    with Client() as client:
        assert client.runs() == []


def test_all_that_is_written_is_private_in_folders_that_were_there(layerdiff, tmp_path, request):
    request.addfinalizer(partial(os.umask, os.umask(0)))
    store, output = settings.store_dir(), tmp_path / "output"
    for folder in (store, output):
        folder.mkdir(mode=0o755)

    def readable():
        paths = [*store.rglob("*"), *output.rglob("*")]
        return [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]

    record("a")
    record("b")
    assert list(store.rglob("*.ldf")) and not readable()
    (faulty := model())[1].register_forward_hook(lambda module, args, out: out * 2)
    with shadow(faulty, log=output / "logs/log.csv", reproducers=output / "calls/failed"):
        faulty(IDS)
    for command in (
        ["control", "a", "off"],
        ["export", "a", "--output", output / "new/a.ldrun"],
        ["compare", "a", "b", "--output", output / "report.md"],
        ["tensors", "download", "a", "--output", output / "tensors"],
    ):
        assert layerdiff(*command).code == 0, command
    other = Store.open(store, f"sqlite:///{output}/other.db")
    assert list(output.rglob("replay.py")) and not readable()
    other.close()
