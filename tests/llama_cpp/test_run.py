"""`layerdiff run`, with commands that are not llama.cpp."""

import signal
import subprocess
import sys

import pytest

from tests.llama_cpp.running import LAYERDIFF, environment, events_of, passes_of
from tests.support.forked import SpooledRun


def run(store, *words):
    command = [*LAYERDIFF, "run", *words]
    return subprocess.run(
        command, env=environment(store), capture_output=True, text=True, input="in"
    )


def test_a_python_command_keeps_its_arguments_streams_and_code(tmp_path):
    script = "import sys, numpy, layerdiff; layerdiff.dumper.dump('x', numpy.ones(3));"
    script += "print(input(), *sys.argv[1:]); sys.exit(7)"
    done = run(
        tmp_path, "--name", "mine", "--", sys.executable, "-c", script, "--name", "--", "a b"
    )
    assert (done.returncode, done.stdout) == (7, "in --name -- a b\n")
    assert "Nothing was recorded" not in done.stderr
    recorded = SpooledRun(tmp_path)
    assert (recorded.info.name, len(passes_of(recorded))) == ("mine", 1)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--"], 2, "Give the command"),
        (["--", "no-such-program"], 127, "Cannot start"),
        (["sh", "-c", "kill -9 $$"], 137, "Nothing was recorded"),
    ],
)
def test_a_command_that_records_nothing(tmp_path, words, code, message):
    done = run(tmp_path, *words)
    assert done.returncode == code and message in done.stderr


def test_a_signal_reaches_the_command(tmp_path):
    script = "trap 'exit 5' TERM; echo ready; while :; do sleep 0.05; done"
    command = [*LAYERDIFF, "run", "--", "sh", "-c", script]
    with subprocess.Popen(command, env=environment(tmp_path), stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 5


def test_a_static_build_is_said_to_be_unseen(tmp_path):
    """It is known by a string of llama.cpp's library in the program itself."""
    (tmp_path / "main.c").write_text(
        'int puts(const char *); int main() { puts("blk.%d.attn_q"); }'
    )
    subprocess.run(["cc", "main.c", "-o", "server"], cwd=tmp_path, check=True)
    done = run(tmp_path / "store", "--", tmp_path / "server")
    assert (done.returncode, done.stdout) == (0, "blk.%d.attn_q\n")
    [unseen] = events_of(SpooledRun(tmp_path / "store"), "unseen")
    assert "server is linked statically" in unseen.reason and unseen.reason in done.stderr
