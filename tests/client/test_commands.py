import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import layerdiff_cli as cli
from layerdiff_core.config import settings
from layerdiff_core.events import CheckOutcome
from tests.client.recorded import spool_run
from tests.support.mock_server import ClosedPort
from tests.support.synthetic import WIDTH, synthetic_frames


def names(layerdiff, *flags):
    return [each["name"] for each in json.loads(layerdiff("runs", "--json", *flags).out)["items"]]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["..", "a/b/../c", "50% é?#", "a\x9b2J\u202e", "-"])
def test_any_run_name_stays_a_name(layerdiff, shared_server, project, name, tmp_path):
    shared_server.send(synthetic_frames(name, project=project))
    assert names(layerdiff) == [name]
    outcomes = [layerdiff(*argv) for argv in (["runs"], ["export", name], ["delete", name])]
    assert [outcome.code for outcome in outcomes] == [0, 0, 0]
    assert all((each.out + each.err).replace("\n", "").isprintable() for each in outcomes)
    assert len(list(tmp_path.glob("*.ldrun"))) == 1 and names(layerdiff) == []


def test_runs_are_paged_and_filtered(layerdiff, shared_server, project, monkeypatch):
    monkeypatch.setattr("layerdiff_client.rest.PAGE_SIZE", 2)
    for name in "abcde":
        shared_server.send(synthetic_frames(name, project=project, tokens=1, tags=[f"t{name}"]))
    assert names(layerdiff) == list("edcba")
    assert names(layerdiff, "--tag", "tb") == ["b"]
    assert "newest 3" in layerdiff("runs", "--limit", "3").out
    assert "With --project" in layerdiff("runs", "--project", "empty").out
    assert layerdiff("delete", "a", "misspelt").code == 2 and len(names(layerdiff)) == 5


def test_health_shows_nan_and_failed_checks(layerdiff, shared_server, project):
    shared_server.send(synthetic_frames("good", project=project))
    frames = list(synthetic_frames("bad", project=project))
    frames[0].passes[0].rows_of(3)["nan"][0, 2] = 1
    frames[0].events.append(CheckOutcome(check="shadow", module="layers.5", status="failed"))
    shared_server.send(frames)
    assert layerdiff("health", "good").code == 0
    outcome = layerdiff("health", "bad")
    assert outcome.code == 1
    assert "error: layers.2" in outcome.out and "shadow failed: layers.5" in outcome.out


def test_whole_tensors_are_downloaded(layerdiff, shared_server, project, tmp_path):
    frames = list(synthetic_frames("run", project=project))
    values = np.arange(8 * WIDTH, dtype=np.float32).reshape(8, WIDTH)
    frames[1].passes[0].whole = safetensors.numpy.save({"3": values})
    shared_server.send(frames)
    assert "layers.2" in layerdiff("tensors", "list", "run").out
    assert layerdiff("tensors", "download", "run", "--module", "layers.2", "-o", "t").code == 0
    (name,) = json.loads((tmp_path / "t/index.json").read_text())
    assert (safetensors.numpy.load_file(tmp_path / "t" / name)["tensor"] == values).all()
    missing = layerdiff("tensors", "download", "run", "--steps", "0")
    assert missing.code == 2 and "LAYERDIFF_FULL" in missing.err


def test_control_changes_only_what_is_named(layerdiff, shared_server, project):
    shared_server.send(synthetic_frames("run", project=project))

    def overrides(*argv):
        control = json.loads(layerdiff("control", "run", *argv, "--json").out)
        return {name: value for name, value in control.items() if value is not None}

    assert overrides("off") == {"enabled": False}
    assert overrides("--include", "*.mlp") == {"enabled": False, "include": "*.mlp"}
    assert layerdiff("control", "run", "--steps", "9-1").code == 2
    assert overrides("reset") == {}


def test_doctor_finds_nothing_wrong_with_a_good_setup(layerdiff, project, monkeypatch):
    monkeypatch.setenv("LAYERDIFF_ENABLE", "1")
    outcome = layerdiff("doctor")
    assert outcome.code == 0 and "accepts frames" in outcome.out, outcome
    assert names(layerdiff) == []


def test_doctor_names_each_problem(layerdiff, project, monkeypatch):
    def problems(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"LAYERDIFF_{name}", value)
        outcome = layerdiff("doctor", "--json", "--python", "no-such-python")
        assert outcome.code == 1
        items = json.loads(outcome.out)["items"]
        return " ".join(item["message"] for item in items if item["level"] == "problem")

    found = problems(ENABLED="1", STEPS="9-1", EXCLUDE="*", TOKEN="not-the-token")
    for words in ("ENABLE is not set", "Closest", "9-1", "every module", "TOKEN", "no-such-python"):
        assert words in found
    assert "not-the-token" not in found
    with ClosedPort() as closed:
        assert closed.url in problems(SERVER=closed.url)
    spool_run("waiting")
    assert "SPOOL_BYTES" in problems(SERVER="", SPOOL_BYTES="1KB")
    assert "cannot be written" in problems(DIR=str(next(settings.store_dir().rglob("*.ldf"))))


def test_a_misspelt_command_gets_the_closest(layerdiff):
    outcome = layerdiff("comprae")
    assert outcome.code == 2 and '"compare"' in outcome.err


def test_commands_load_no_heavy_library(project):
    result = python(
        "import sys; from layerdiff_cli import main\n"
        "main(['runs']); main(['compare', 'a', 'b']); main(['upload'])\n"
        "print({'torch', 'plotly', 'fastapi', 'sqlalchemy'} & set(sys.modules))"
    )
    assert result.stdout.splitlines()[-1] == "set()", result.stderr


@pytest.mark.parametrize("verb", ["runs", "serve"])
def test_without_the_server_extra_the_fix_is_named(verb):
    result = python(
        "import sys; sys.modules.update(fastapi=None, uvicorn=None, sqlalchemy=None)\n"
        f"from layerdiff_cli import main; sys.exit(main([{verb!r}]))"
    )
    assert result.returncode == 2 and "[server]" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_closed_pipe_keeps_the_exit_code(shared_server, project):
    shared_server.send(synthetic_frames("base", project=project))
    shared_server.send(synthetic_frames("bad", project=project, fault="layers.3"))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "layerdiff_client", "compare", "base", "bad"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize("verb", cli.VERBS)
def test_every_command_and_flag_is_documented(verb):
    pages = (Path(__file__).parents[2] / "docs").rglob("*.md")
    about = [text for page in pages if f"layerdiff {verb}" in (text := page.read_text())]
    usage = cli.verb_parser(verb, cli.load_verb(verb)).format_help()
    flags = set(re.findall(r"(?<![\w-])--[a-z-]+", usage)) - {"--help"}
    assert about and {flag for flag in flags if flag not in "".join(about)} == set()
