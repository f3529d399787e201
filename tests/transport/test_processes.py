"""Real inference processes, with the server or the disk against them."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from layerdiff_cli import main
from layerdiff_client import Client
from layerdiff_core.config import settings
from layerdiff_core.format import spool
from layerdiff_core.format.codec import decode_frame
from tests.support.mock_server import HANG, ClosedPort, MockServer
from tests.support.servers import server, wait_for  # noqa: F401

HOST = [sys.executable, str(Path(__file__).with_name("host.py"))]
PASSES = 20
TOKEN = "a-secret-token"


def environment(**variables):
    variables = {"ENABLE": "1", "RUN": "run", "TOKEN": TOKEN, **variables}
    return {**os.environ, **{f"LAYERDIFF_{name}": value for name, value in variables.items()}}


def run_host(*flags, **variables):
    result = subprocess.run(
        [*HOST, *flags], env=environment(**variables), capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0 and TOKEN not in result.stderr, result.stderr
    return result


def spooled():
    return [decode_frame(path.read_bytes()) for path in spool.spooled_frames(settings.store_dir())]


def passes(frames):
    return sum(len(frame.passes) for frame in {frame.key: frame for frame in frames}.values())


def lost(frames):
    return sum(event.passes for frame in frames for event in frame.events if event.kind == "loss")


@pytest.fixture(scope="module")
def plain_output():
    return run_host(ENABLE="0").stdout


def assert_unharmed(result, plain_output):
    assert result.stdout == plain_output
    lines = result.stderr.splitlines()
    assert 1 <= len(lines) <= 3 and all(line.startswith("layerdiff: ") for line in lines), lines


def test_no_thread_is_left_for_python_to_stop():
    program = """
import atexit, threading, time
delete = threading.Thread._delete
threading.Thread._delete = lambda thread: (time.sleep(0.1), delete(thread))  # a busy machine
atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
import torch
torch.nn.Sequential(torch.nn.Linear(4, 4))(torch.ones(2, 4))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment(), capture_output=True, text=True
    )
    assert (done.stdout, passes(spooled())) == ("['MainThread']\n", 1)


def test_a_hanging_server_changes_nothing_and_loses_nothing(plain_output):
    with MockServer(lambda body: HANG) as mock:
        assert_unharmed(run_host(SERVER=mock.url), plain_output)
    assert passes(spooled()) == PASSES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answers", "delivered"),
    [([200], True), ([401], False), ([500], False), ([(429, {"Retry-After": "60"})], False)],
)
def test_whatever_the_server_answers(plain_output, answers, delivered):
    remaining = itertools.cycle(answers)
    with MockServer(lambda body: next(remaining)) as mock:
        assert_unharmed(run_host(SERVER=mock.url), plain_output)
    assert (passes(mock.frames), passes(spooled())) == ((PASSES, 0) if delivered else (0, PASSES))


@pytest.mark.slow
def test_a_refused_frame_is_counted_and_the_rest_arrive(plain_output):
    refusals = [413]
    with MockServer(
        lambda b: refusals.pop() if refusals and decode_frame(b).passes else 200
    ) as mock:
        assert_unharmed(run_host(SERVER=mock.url), plain_output)
    assert lost(mock.frames) > 0 and passes(mock.frames) + lost(mock.frames) == PASSES


@pytest.mark.slow
def test_with_a_full_disk_frames_still_stream(plain_output):
    with MockServer() as mock:
        assert_unharmed(run_host("--file-limit", "64", SERVER=mock.url), plain_output)
    assert passes(mock.frames) == PASSES and not list(settings.store_dir().rglob("*.part"))


@pytest.mark.slow
def test_with_no_disk_and_no_server_inference_goes_on(plain_output):
    settings.store_dir().write_text("a file where the folder should be")
    result = run_host()
    assert_unharmed(result, plain_output)
    assert "dropped" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "streams", "loops"), [(["--fork"], 2, 3), (["--threads=8"], 1, 8)]
)
def test_forks_and_threads_send_each_pass_once(flags, streams, loops):
    with MockServer() as mock:
        run_host(*flags, SERVER=mock.url)
    assert len({frame.key for frame in mock.frames}) == len(mock.frames)
    assert len({frame.run.id for frame in mock.frames}) == 1
    assert len({frame.stream.id for frame in mock.frames}) == streams
    assert passes(mock.frames) == loops * PASSES


class Interactive(subprocess.Popen):
    def __init__(self, **variables):
        pipe = subprocess.PIPE
        command = [*HOST, "--interactive"]
        super().__init__(command, env=environment(**variables), stdin=pipe, stdout=pipe, bufsize=0)

    def infer(self):
        self.stdin.write(b"\n")
        assert self.stdout.readline() == b"done\n"


@pytest.mark.slow
def test_after_sigkill_with_the_server_down_upload_delivers_the_run(server, monkeypatch):  # noqa: F811
    with ClosedPort() as closed, Interactive(SERVER=closed.url) as host:
        for _ in range(3):
            host.infer()
        wait_for(lambda: passes(spooled()) == 3)  # with no flush and no exit
        host.kill()
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    assert main(["upload"]) == 0
    with Client() as client:
        assert client.run("run").passes == 3


@pytest.mark.slow
def test_losses_reach_the_report(capsys):
    run_host(RUN="base")
    main(["runs"])  # empties the spool
    run_host(RUN="short of room", SPOOL_BYTES="64KB")
    capsys.readouterr()
    main(["compare", "base", "short of room", "--json"])
    coverage = json.loads(capsys.readouterr().out)["coverage"]
    assert coverage["frames_lost"] > 0 and "LAYERDIFF_SPOOL_BYTES" in coverage["losses"][0]


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [True, False], ids=["server", "local store"])
def test_a_live_process_is_refiltered_paused_and_resumed(streaming, request, monkeypatch):
    if streaming:
        for name, value in request.getfixturevalue("server").env.items():
            monkeypatch.setenv(name, value)

    def recorded():
        return [item for frame in client.frames("run") for item in frame.passes]

    def infer_until(condition):
        wait_for(lambda: host.infer() or time.sleep(0.2) or (client.runs() and condition()))

    def only_module_1():
        return any(
            {call.module for call in item.layout.calls} - {""} == {"1"} for item in recorded()
        )

    def skipped_steps():
        return (items := recorded())[-1].step >= len(items)

    with Interactive(TOKEN=settings.token() or "") as host, Client() as client:
        infer_until(lambda: True)
        assert main(["control", "run", "--include", "1"]) == 0
        infer_until(only_module_1)
        switches = itertools.cycle(["off"] * 8 + ["on"] * 8)
        infer_until(lambda: main(["control", "run", next(switches)]) or skipped_steps())
