"""An exception of the host's can land at any line of the agent. The host must get it."""

import ctypes
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from layerdiff import dumper
from layerdiff.capture.state.threads import thread
from layerdiff_core.interrupts import pass_on_interrupt
from tests.support.matching import ids

TRIALS = int(os.environ.get("INTERRUPT_TRIALS", "120"))
KINDS = (TimeoutError, RuntimeError, ValueError, KeyError, TypeError, KeyboardInterrupt)
TEXT = ids(6)


def run_raising(work, line, error):
    """Raises at the agent's nth line. Returns how many of its lines ran."""
    count = 0

    def each_line(frame, event, _):
        nonlocal count
        count += event == "line"
        if event == "line" and count == line:
            raise error
        return each_line

    def each_call(frame, *_):
        return each_line if frame.f_globals.get("__name__", "").startswith("layerdiff") else None

    sys.settrace(each_call)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("kernel", ["native", "torch"])
def test_an_exception_at_any_line_reaches_the_host_and_recording_goes_on(record, llama, kernel):
    def step():
        llama(TEXT)
        dumper.dump("text", TEXT)

    def work():
        step()
        lines, draw = run_raising(step, 0, None), random.Random(0)
        for _ in range(TRIALS):
            error = draw.choice(KINDS)("the deadline")
            # The ends of a pass hold few lines, and most of its state.
            line = draw.choice(
                [draw.randint(1, 300), draw.randint(1, lines), lines - draw.randrange(300)]
            )
            try:
                # Some passes are shorter, since weights are not looked at before each.
                assert run_raising(step, line, error) < line
            except type(error) as caught:
                assert caught is error
            assert (thread.tape, thread.busy) == (None, False)
            assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        dumper.flush()
        llama(TEXT)

    whole = record(lambda: llama(TEXT), llama, KERNEL=kernel).passes[0]
    run = record(work, llama, KERNEL=kernel)
    assert run.passes[-1].rows.tobytes() == whole.rows.tobytes()
    assert run.passes[-1].layout.calls == whole.layout.calls
    assert "an error in the agent" not in {event.reason for event in run.events("loss")}


class Expired(Exception):
    def __init__(self, message="too late"):
        super().__init__(message)


@pytest.mark.parametrize("kind", [TimeoutError, Expired])
def test_an_exception_set_by_another_thread_is_the_hosts(kind):
    host = ctypes.c_ulong(threading.get_ident())
    set_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc
    with pytest.raises(kind):
        try:
            threading.Timer(0.05, set_exception, (host, ctypes.py_object(kind))).start()
            while True:
                pass
        except Exception as error:
            pass_on_interrupt(error)


def raise_expired():
    raise Expired


@pytest.mark.parametrize(
    "work",
    [raise_expired, lambda: 1 // 0, lambda: torch.ones(2) @ torch.ones(3), iter(()).__next__],
)
def test_an_error_of_the_code_itself_is_not(work):
    with pytest.raises((Expired, ZeroDivisionError, RuntimeError, StopIteration)) as caught:
        work()
    assert pass_on_interrupt(caught.value) is None


@pytest.mark.slow
def test_deadlines_by_signal_all_arrive(tmp_path):
    variables = {"LAYERDIFF_ENABLE": "1", "LAYERDIFF_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("deadlines.py"), "1000", "4"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr
    assert "Error" not in done.stderr
