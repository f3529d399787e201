"""upload, export and import."""

import json
import shutil
from pathlib import Path

import pytest

from layerdiff_client import Client
from layerdiff_core.config import settings
from layerdiff_core.format import spool
from layerdiff_core.format.codec import decode_frame
from tests.client.recorded import spool_run
from tests.support.mock_server import ClosedPort, MockServer

SAMPLES = Path(__file__).parents[1] / "samples"


def stored(server=None):
    with Client(server) as client:
        return {run.name: run.frames for run in client.runs()}


def waiting():
    return list(spool.spooled_frames(settings.store_dir()))


def test_upload_sends_the_spool_and_what_a_local_command_took_from_it(layerdiff, project):
    spool_run("seen locally")
    assert stored(server="") == {"seen locally": 3} and not waiting()
    spool_run("spooled")
    outcome = layerdiff("upload")
    assert outcome.code == 0 and "6 frames of 2 runs" in outcome.out
    assert stored() == {"seen locally": 3, "spooled": 3} and not waiting()

    layerdiff("delete", "seen locally")
    assert "Nothing" in layerdiff("upload").out
    layerdiff("upload", "--again")
    assert stored() == {"seen locally": 3, "spooled": 3}


def test_upload_of_one_run_sends_no_other(layerdiff, project):
    spool_run("private")
    assert stored(server="") == {"private": 3}
    wanted = spool_run("left over")[0].parent.name
    spool_run("spooled too")
    assert "3 frames of 1 run" in layerdiff("upload", "--run", wanted).out
    assert stored() == {"left over": 3}
    layerdiff("upload", "--run", "spooled too")
    assert stored() == {"left over": 3, "spooled too": 3}
    for unknown in ("", "nowhere"):
        outcome = layerdiff("upload", "--run", unknown)
        assert outcome.code == 2 and "Nothing of run" in outcome.err
    assert "private" not in stored()


@pytest.mark.parametrize("index", [0, -1])
@pytest.mark.parametrize("alone", [False, True])
def test_a_torn_file_is_set_aside_and_counted_in_the_report(layerdiff, project, index, alone):
    spool_run("base")
    torn = spool_run("run")[index]
    start = torn.read_bytes()[:100]
    if alone:
        torn.unlink()
        layerdiff("upload")
    spool.write_atomically(torn, start)
    outcome = layerdiff("upload")
    assert outcome.code == 2 and torn.name in outcome.err and layerdiff("upload").code == 0
    report = json.loads(layerdiff("compare", "base", "run", "--json").out)
    assert report["verdict"] == "inconclusive"
    assert (report["coverage"]["frames_lost"], report["coverage"]["tokens_compared"]) == (1, 16)


def test_refused_frames_are_sent_on_request(layerdiff, project):
    spool.set_aside(spool_run("run")[0], "413 from a proxy")
    assert layerdiff("upload").code == 0 and stored() == {"run": 2}
    assert layerdiff("upload", "--again").code == 0 and stored() == {"run": 3}
    assert not list(spool.refused_frames(settings.store_dir()))


def test_an_upload_that_fails_loses_nothing(layerdiff, project, monkeypatch):
    paths = spool_run("run")
    monkeypatch.setenv("LAYERDIFF_TOKEN", "wrong")
    assert "LAYERDIFF_TOKEN" in layerdiff("upload").err
    with ClosedPort() as closed:
        monkeypatch.setenv("LAYERDIFF_SERVER", closed.url)
        assert closed.url in layerdiff("upload").err
    with MockServer(lambda body: (200, {"Content-Type": "text/html"})) as login_page:
        monkeypatch.setenv("LAYERDIFF_SERVER", login_page.url)
        assert layerdiff("upload").code == 2
    monkeypatch.delenv("LAYERDIFF_SERVER")
    assert "LAYERDIFF_SERVER is not set" in layerdiff("upload").err
    assert waiting() == paths


def test_upload_waits_for_a_busy_server_and_passes_a_frame_that_breaks_it(layerdiff, monkeypatch):
    paths = spool_run("run")
    busy = [(429, {"Retry-After": "0"}), 503]

    def answer(body):
        if not body:
            return 400
        return busy.pop() if busy else 500 if decode_frame(body).seq == 1 else 200

    with MockServer(answer) as server:
        monkeypatch.setenv("LAYERDIFF_SERVER", server.url)
        assert layerdiff("upload").code == 2
    assert [frame.seq for frame in server.frames] == [0, 2] and waiting() == paths[1:2]


def test_a_run_travels_as_one_file(layerdiff, project, monkeypatch, tmp_path):
    spool_run("run")
    with monkeypatch.context() as offline:
        offline.delenv("LAYERDIFF_SERVER")
        assert layerdiff("export", "run", "-o", "run.ldrun").code == 0
    data = (tmp_path / "run.ldrun").read_bytes()
    flipped = data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]
    for damaged in (data[:-100], flipped, b"something else"):
        (tmp_path / "damaged").write_bytes(damaged)
        outcome = layerdiff("import", "damaged")
        assert outcome.code == 2 and "damaged" in outcome.err and stored() == {}
    assert layerdiff("import", "run.ldrun", "--run", "renamed").code == 0
    assert stored() == {"renamed": 3}


@pytest.fixture
def dump(tmp_path):
    source = next((SAMPLES / "msprobe-statistics").rglob("step0")).parent
    return Path(shutil.copytree(source, tmp_path / "dump"))


def test_a_dump_is_imported_with_progress_and_its_limits(layerdiff, project, dump):
    outcome = layerdiff("import", dump, "--run", "peer", "--json")
    result = json.loads(outcome.out)
    assert result["run"]["project"] == project and "statistics" in " ".join(result["notes"])
    assert "100%" in outcome.err and list(stored()) == ["peer"]


def test_a_damaged_dump_leaves_nothing(layerdiff, project, dump):
    last = max(dump.rglob("dump.json"))
    last.write_bytes(last.read_bytes()[:500])
    outcome = layerdiff("import", dump, "--run", "peer")
    assert outcome.code == 2 and str(last.relative_to(dump)) in outcome.err and stored() == {}
