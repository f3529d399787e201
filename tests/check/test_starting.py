"""Mistakes that `check` reports before an engine starts, and engines that never serve."""

import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from layerdiff.tools.check.command import Command
from layerdiff.tools.check.errors import CheckError
from layerdiff.tools.check.prompts import read_prompts
from layerdiff_cli import main
from tests.engines.tiny import save_tiny

# It leaves a child in a session of its own, and then waits.
STUBBORN = """
import os, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
open(sys.argv[1] + ".part", "w").write(f"{os.getpid()} {child.pid}")
os.rename(sys.argv[1] + ".part", sys.argv[1])
print("loading weights", flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("model")))


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LAYERDIFF_DIR", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code, shown = main(["check", *map(str, words)]), capsys.readouterr()
        assert (code, shown.out) == (2, "")
        assert not list(tmp_path.glob("store/unfinished/*"))
        return shown.err

    return run


def assert_gone(pids):
    for pid in map(int, pids.read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give the engine's command"),
        (["--", "vllm serve x"], "separate words"),
        (["touch", "started", "--model", "./engines-own"], '"./engines-own" does not exist'),
        (["--", "no-such-engine"], "There is no command"),
        (["--prompts", "absent.txt", "--", "touch", "started"], "Cannot read --prompts"),
        (["--", "touch", "started", "serve", "./absent"], "does not exist"),
        (["--model", "MODEL", "--max-memory", "200KB", "--", "touch", "started"], "The layer"),
        (["--model", "MODEL", "--context", "8", "--", "touch", "started"], "context of more"),
        (["--model", "MODEL", "--device", "tpu", "--", "touch", "started"], "Try --device cpu"),
    ],
)
def test_bad_input_starts_nothing(check, model, tmp_path, words, message):
    assert message in check(*(model if word == "MODEL" else word for word in words))
    assert not (tmp_path / "started").exists()


def test_no_traffic_goes_to_a_server_that_had_the_port_already(check):
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert "already listens" in check("--", "true", "--port", other.getsockname()[1])


def test_an_engine_that_dies_shows_its_log(check):
    shown = check("--json", "--", sys.executable, "-c", "print('no more memory'); exit(7)")
    assert "  no more memory\n" in shown
    assert "exited with 7" in shown


def test_an_engine_that_never_answers_is_stopped_with_its_children(check, tmp_path):
    shown = check("--timeout", 3, "--", sys.executable, "-c", STUBBORN, tmp_path / "pids")
    assert "did not answer" in shown
    assert_gone(tmp_path / "pids")


@pytest.mark.slow
def test_a_signal_stops_the_engine_too(tmp_path):
    pids = tmp_path / "pids"
    command = [sys.executable, "-m", "layerdiff_client", "check", "--"]
    command += [sys.executable, "-c", STUBBORN, pids]
    with subprocess.Popen(command, env=os.environ | {"LAYERDIFF_DIR": str(tmp_path)}) as process:
        while not pids.exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 130
    assert_gone(pids)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("vllm serve org/m --port 9", "org/m"),
        ("vllm serve --model=org/m", "org/m"),
        ("python -m sglang.launch_server --model_path org/m", "org/m"),
        ("transformers serve --continuous-batching", None),
    ],
)
def test_the_checkpoint_is_read_from_the_command(line, named):
    assert Command(line.split()).model == named


CHAT = [{"role": "user", "content": "é"}]


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.txt", "\ufeffone\r\n\r\n{two}\r\n".encode(), ["one", "{two}"]),
        ("a.JSONL", b'"one"\n{"prompt": "two\\n"}\n\n', ["one", "two\n"]),
        ("a.json", '[{"messages": [{"role": "user", "content": "é"}]}]'.encode(), [CHAT]),
        ("a.txt", "one".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"\n \n", "holds no prompts"),
        ("a.jsonl", b'"one"\n\ntwo', "Line 3"),
        ("a.jsonl", b'{"question": "one"}', "Prompt 1 .* is not a prompt"),
    ],
)
def test_prompt_files(tmp_path, name, data, expected):
    (tmp_path / name).write_bytes(data)
    if isinstance(expected, str):
        with pytest.raises(CheckError, match=expected):
            read_prompts(tmp_path / name)
    else:
        assert read_prompts(tmp_path / name) == expected
