"""A user's script in a process of its own, streaming to a real server."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import Server

SCRIPT = """
import torch
from layerdiff import PrecisionDebugger

for name, sign in (("before", 1), ("after", -1)):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.Linear(100, 100))
    model[1].weight.data *= sign
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    debugger = PrecisionDebugger(dump_path=f"dumps/{name}")
    debugger.monitor(model)
    debugger.start(model)
    model(torch.randn(4, 100)).sum().backward()
    debugger.stop()
    optimizer.step()
    debugger.step()
"""


@pytest.mark.slow
def test_runs_and_gradients_reach_the_server(tmp_path):
    with Server(tmp_path / "server") as server:
        subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | server.env, check=True)
        pair = {"baseline": "before", "candidate": "after"}
        report = server.http.get("/api/v1/compare", params=pair).json()
        gradients = server.http.get("/api/v1/runs/after/gradients?baseline=before").json()
    assert report["culprits"][0]["module"] == "1"
    agreement = {item["parameter"]: item["equal_signs"] for item in gradients["items"]}
    assert agreement == {"0.weight": 0, "0.bias": 0, "1.weight": 1, "1.bias": 1}
