import os
import signal
import subprocess
import sys

import pytest

from layerdiff.capture.model import models
from layerdiff.tools.checks import environment
from layerdiff_client import Client
from layerdiff_core.config import settings
from tests.support.recorded import Recorded
from tests.support.servers import wait_for

HOST = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.SiLU(), torch.nn.Tanh())
model[1].forward = torch.nn.functional.gelu
library = torch.library.Library("aten", "IMPL")
library.impl("tanh", torch.sigmoid, "CPU")
for _ in range(50):
    model(torch.ones(4, 32))
sys.stdin.read()
"""


def failed_calls(store):
    counts = {}
    for event in Recorded.read(store).events("check"):
        if event.status == "failed":
            key = event.check, event.module, event.op
            counts[key] = counts.get(key, 0) + event.calls
    return counts


@pytest.mark.slow
def test_variables_alone_check_a_worker_that_is_then_killed():
    variables = {
        "LAYERDIFF_RUN": "suspect",
        "LAYERDIFF_SHADOW": " 'SiLU, Linear' ",
        "LAYERDIFF_CHECK_OPS": "On",
        "LAYERDIFF_PERTURB": "Bit-Noise",
    }
    expected = {("shadow", "1", ""): 50, ("check_ops", "2", "aten.tanh.default"): 10}
    store, command = settings.store_dir(), [sys.executable, "-c", HOST]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as worker:
        try:
            wait_for(lambda: worker.poll() is not None or failed_calls(store) == expected)
        finally:
            worker.kill()
        errors = worker.stderr.read()
    assert worker.returncode == -signal.SIGKILL, errors
    assert "layerdiff: shadow: 1: failed" in errors
    events = Recorded.read(store).events("check")
    assert len(events) < 100 and {"shadow", "check_ops", "perturb"} == {e.check for e in events}
    with Client() as client:
        failures = client.checks("suspect", status="failed")
    assert {(f.check, f.module, f.op): f.calls for f in failures} == expected


def test_a_bad_value_warns_and_starts_nothing(monkeypatch, capsys):

    monkeypatch.setattr(environment, "_started", False)
    monkeypatch.setenv("LAYERDIFF_PERTURB", "1")
    monkeypatch.setenv("LAYERDIFF_PERTURB_MODE", "bitnoise")
    before = list(models.callbacks)
    environment.from_environment()
    assert 'Closest: "bit_noise"' in capsys.readouterr().err and models.callbacks == before
