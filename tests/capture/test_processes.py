"""Real processes that know nothing of layerdiff, started with its variables."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from layerdiff_core.config import settings
from tests.support.recorded import Recorded

MODEL = """
import os, sys, threading, time, torch
model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Tanh())
def work(*_):
    model(torch.ones(2, 40))
"""
PRINT_RUN = "from layerdiff.capture.state import launch as l; print(l.join(l.Settings()))"


def launch(*arguments, **variables):
    env = os.environ | {"OMP_NUM_THREADS": "1", "LAYERDIFF_ENABLE": "Yes"}
    env |= {f"LAYERDIFF_{key}": value for key, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "serve.py"
        path.write_text(MODEL + textwrap.dedent(body))
        return path

    return write


@pytest.mark.parametrize("value", ["", "0", "Off"])
def test_switched_off_it_imports_nothing(value):
    done = launch(
        "-c", "import sys; print([m for m in sys.modules if 'layerdiff' in m])", ENABLE=value
    )
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_a_process_without_torch_pays_little_and_makes_no_run():
    done = launch("-c", "import sys; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))")
    assert (done.stdout, done.stderr) == ("set()\n", "")
    assert not settings.store_dir().exists()


def test_a_launch_is_one_run_and_the_next_is_another():
    child = f"subprocess.run([sys.executable, '-c', {PRINT_RUN!r}], env=os.environ | env)"
    envs = "{}, {}, {'LAYERDIFF_RUN': 'b'}, {'LAYERDIFF_RUN': 'b'}"
    parent = f"import os, subprocess, sys\nfor env in {envs}: {child}"
    first, second = (launch("-c", parent, RUN="a").stdout.split() for _ in range(2))
    assert first[0] == first[1]
    assert len({*first, *second}) == 6


def test_a_launch_id_joins_processes_with_no_common_parent():
    runs = [launch("-c", PRINT_RUN, LAUNCH_ID=job).stdout for job in ("7", "7", "8")]
    assert runs[0] == runs[1] != runs[2]


def test_its_own_commands_never_attach(tmp_path):
    for name, expected in (("layerdiff", "False\n"), ("serve.py", "True\n")):
        (tmp_path / name).write_text(
            "from layerdiff.capture.state.run_state import default_run as r; print(r().enabled())"
        )
        assert (
            launch("-P" if sys.version_info >= (3, 11) else "-I", tmp_path / name).stdout
            == expected
        )


def test_threads_forks_and_a_kill_lose_nothing(script):
    body = """
    import multiprocessing
    work()
    threads = [threading.Thread(target=lambda: [work() for _ in range(25)]) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    work()
    time.sleep(float(sys.argv[1]))
    os.kill(os.getpid(), 9)
    """
    done = launch(script(body), 3, RUN="served")  # a second, and slack for a busy machine
    assert done.returncode == -signal.SIGKILL
    run = Recorded.read(settings.store_dir())
    assert {frame.run.name for frame in run.frames} == {"served"}
    assert len({frame.run.id for frame in run.frames}) == 1
    assert len({frame.stream.id for frame in run.frames}) == 2
    assert [len(item.layout.calls) for item in run.passes] == [3] * 203
    assert len(run.events("goodbye")) == 1  # the child's
    assert done.stderr.count("\n") == 1 and '"served"' in done.stderr


@pytest.mark.slow
def test_the_ranks_of_torchrun_form_one_run(script):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--rdzv-backend=static"]
    done = launch("-m", "torch.distributed.run", *options, script("work()"))
    assert done.returncode == 0, done.stderr
    frames = Recorded.read(settings.store_dir()).frames
    assert len({(frame.run.id, frame.run.name) for frame in frames}) == 1
    assert {(frame.stream.rank, frame.stream.world_size) for frame in frames} == {(0, 2), (1, 2)}


@pytest.mark.slow
def test_workers_of_a_parent_that_sets_the_variable_late_form_one_run(script):
    body = """
    if __name__ == "__main__":
        os.environ["LAYERDIFF_ENABLE"] = "1"
        torch.multiprocessing.spawn(work, nprocs=2)
    """
    assert launch(script(body), ENABLE="").returncode == 0
    run = Recorded.read(settings.store_dir())
    assert len({frame.run.id for frame in run.frames}) == 1
    assert len(run.passes) == len(run.events("goodbye")) == 2


@pytest.mark.slow
def test_the_host_is_unchanged_whatever_the_settings(script, tmp_path):
    body = """
    import random
    random.seed(0), torch.manual_seed(0)
    torch.nn.init.normal_(model[0].weight), torch.nn.init.zeros_(model[0].bias)
    print(model(torch.rand(2, 40)).tolist(), time.sleep(1), torch.rand(1), random.random())
    """
    (tmp_path / "file").touch()
    bad = {
        "DIR": str(tmp_path / "file" / "store"),
        "STEPS": "soon",
        "FILTER": "a b",
        "RUN": "x" * 300,
    }
    plain, recorded = launch(script(body), ENABLE=""), launch("-W", "error", script(body), **bad)
    assert (recorded.returncode, recorded.stdout) == (0, plain.stdout), recorded.stderr
    for setting in ("STEPS", "FILTER", "RUN"):
        assert recorded.stderr.count(f"LAYERDIFF_{setting}") == 1
    assert "Traceback" not in recorded.stderr


@pytest.mark.slow
def test_a_live_process_is_refiltered_from_the_command_line(script):
    body = """
    import pathlib, subprocess
    from layerdiff import dumper
    from layerdiff.capture.state import control
    work()
    dumper.flush()
    command = pathlib.Path(sys.executable).with_name("layerdiff")
    subprocess.run([command, "control", "live", "--include", "Tanh"], check=True)
    while control.current().include is None:
        time.sleep(0.05)
    work()
    """
    done = launch(script(body), RUN="live")
    assert done.returncode == 0, done.stderr
    last = Recorded.read(settings.store_dir()).passes[-1]
    assert (last.step, [call.cls for call in last.layout.calls]) == (1, ["Tanh"])
