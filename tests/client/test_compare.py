import csv
import io
import json
from xml.etree import ElementTree

import pytest

from layerdiff_cli.compare_options import read_map
from layerdiff_client import Client
from tests.client.recorded import spool_frames, spool_run
from tests.support.synthetic import synthetic_frames


@pytest.fixture
def runs(shared_server, project):
    for name, fault in [("base", None), ("same", None), ("bad", "layers.3")]:
        shared_server.send(synthetic_frames(name, project=project, fault=fault, tags=[name]))
    unrelated = list(synthetic_frames("unrelated", project=project))
    for frame in unrelated:
        frame.passes[0].tokens["name"] += 1
    shared_server.send(unrelated)


@pytest.mark.parametrize(
    ("candidate", "verdict", "code"),
    [("same", "identical", 0), ("bad", "regression", 1), ("unrelated", "inconclusive", 3)],
)
def test_the_exit_code_follows_the_verdict(layerdiff, runs, candidate, verdict, code):
    outcome = layerdiff("compare", "base", "--json", candidate)
    assert (outcome.code, json.loads(outcome.out)["verdict"]) == (code, verdict)
    assert layerdiff("compare", "base", candidate).out.startswith(verdict.upper())


def test_the_local_store_sees_the_spool_with_no_server(layerdiff):
    spool_run("base")
    spool_run("bad", fault="layers.3")
    outcome = layerdiff("compare", "base", "bad")
    assert outcome.code == 1 and "At fault\n  layers.3\n" in outcome.out
    with Client() as client:
        assert [each.module for each in client.compare("base", "bad").culprits] == ["layers.3"]


def test_a_run_that_is_partly_unsent_gets_a_warning(layerdiff, runs, shared_server, project):
    *sent, unsent = synthetic_frames("partial", project=project)
    shared_server.send(sent)
    spool_frames([unsent])
    assert "layerdiff upload" in layerdiff("compare", "base", "partial").err
    assert layerdiff("compare", "base", "same").err == ""


def test_every_error_exits_2_and_leaves_standard_output_empty(layerdiff, runs, monkeypatch):
    failures = [
        (["bsae", "bad"], 'Closest: "base"'),
        (["bad"], "baseline"),
        (["base", "bad", "--limit", "layers.3"], "Write a rule"),
        (["base", "bad", "--map", "missing.json"], "missing.json"),
        (["base", "bad", "--output", "."], "folder"),
        (["base", ""], "not valid"),
    ]
    for argv, words in failures:
        outcome = layerdiff("compare", *argv, "--json")
        assert (outcome.code, outcome.out) == (2, "") and words in outcome.err, outcome
    monkeypatch.setattr(Client, "compare", lambda *_, **__: 1 / 0)
    assert layerdiff("compare", "base", "bad").code == 2


def test_the_format_follows_the_files_suffix(layerdiff, runs, tmp_path):
    for name in ("r.md", "r.csv", "r.xml", "new/r.json", "r.html"):
        assert layerdiff("compare", "base", "bad", "-o", name).code == 1
    assert (tmp_path / "r.md").read_text().startswith("## layerdiff: regression")
    rows = csv.DictReader(io.StringIO((tmp_path / "r.csv").read_text()))
    assert [row["module"] for row in rows if row["culprit"] == "true"] == ["layers.3"]
    assert ElementTree.parse(tmp_path / "r.xml").find(".//*[@name='layers.3']/failure") is not None
    assert json.loads((tmp_path / "new/r.json").read_text())["verdict"] == "regression"
    assert (tmp_path / "r.html").read_text().startswith("<!doctype html>")


def test_flags_are_laid_over_the_projects_settings(layerdiff, runs):
    assert layerdiff("compare", "base", "bad", "--limit", "layers.3=90%").code == 0
    assert layerdiff("compare", "base", "bad").code == 1
    assert "layers.3" in layerdiff("project", "--limit", "layers.3=0.9").out
    outcome = layerdiff("compare", "base", "bad", "--class", "layers.4=b", "--json")
    classes = {each["module"]: each["operator_class"] for each in json.loads(outcome.out)["layers"]}
    assert (outcome.code, classes["layers.4"]) == (0, "B")
    layerdiff("project", "--clear", "limits", "--noise", "same")
    report = json.loads(layerdiff("compare", "base", "bad", "--json").out)
    assert (report["verdict"], report["noise"]["name"]) == ("regression", "same")
    assert (
        json.loads(layerdiff("compare", "base", "bad", "--json", "--noise", "").out)["noise"]
        is None
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_map_file_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "map.json"
    path.write_bytes('{\r\n"*.qk ": ["*.q", "*.k",], // fused\r\n"a": "b",\r\n}'.encode(encoding))
    assert read_map(path) == {"*.qk": ["*.q", "*.k"], "a": "b"}


def test_regressions_against_the_baseline(layerdiff, runs):
    assert layerdiff("regressions").code == 3
    assert '"base"' in layerdiff("baseline", "set", "base").out
    assert [layerdiff("compare", name).code for name in ("same", "bad")] == [0, 1]
    outcome = layerdiff("regressions", "--since", "1h", "--module", "layers:3")
    assert outcome.code == 1 and outcome.out.startswith("bad (")
    assert layerdiff("regressions", "--tag", "same").code == 0
    assert (
        json.loads(layerdiff("regressions", "--until", "2001-01-01", "--json").out)["items"] == []
    )
    assert layerdiff("delete", "base").code == 2
    assert "no baseline" in layerdiff("baseline", "clear").out


def test_flags_win_over_stored_rules_and_reach_the_page(layerdiff, runs, tmp_path):
    layerdiff("project", "--limit", "layers.3=1e-9", "--limit", "*=1000")
    assert layerdiff("compare", "base", "bad").code == 0
    assert layerdiff("compare", "base", "bad", "--limit", "layers.3=1e-9", "-o", "r.html").code == 1
    assert '"verdict":"regression"' in (tmp_path / "r.html").read_text()


def test_a_frame_of_a_newer_format_waits_in_the_spool(layerdiff):
    spool_run("base")
    last = spool_run("new")[-1]
    sound = last.read_bytes()
    last.write_bytes(sound[:4] + bytes([sound[4] + 1]) + sound[5:])
    assert "still in the spool" in layerdiff("compare", "base", "new").err
    last.write_bytes(sound)  # as if this version had been upgraded to read it
    report = json.loads(layerdiff("compare", "base", "new", "--json").out)
    assert (report["verdict"], report["coverage"]["tokens_baseline_only"]) == ("identical", 0)


def test_the_short_report_ends_with_the_link_that_the_dashboard_lists(
    layerdiff, project, shared_server, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "80")
    for name, fault in (("base", None), ("same", None), ("bad", "layers.3")):
        frames = list(synthetic_frames(name, project=project, fault=fault))
        frames[0].events[0].values["command"] = "python serve.py --key SECRET"
        shared_server.send(frames)
    layerdiff("export", "base", "--output", "golden.ldrun")
    for *words, most in (
        ("base", "same", 8),
        ("base", "bad", "--max-kl", "1e-6", "--since", "1h", 16),
        ("golden.ldrun", "bad", 16),
    ):
        short = layerdiff("compare", *words).out
        newest = shared_server.http.get(f"/api/v1/reports?project={project}").json()["items"][0]
        assert short.splitlines()[-1] == f"Page: {shared_server.url}/{newest['address']}"
        assert len(short.splitlines()) <= most and "SECRET" not in short
    assert "Layers" in layerdiff("compare", "base", "bad", "--verbose").out
    assert "SECRET" in layerdiff("compare", "base", "bad", "--with-prompts").out
    assert "Page" not in layerdiff("compare", "golden.ldrun", "golden.ldrun").out
