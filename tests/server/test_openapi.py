"""Schemathesis against the OpenAPI description, on a real server."""

import subprocess
import sys

import pytest

from tests.server.harness import rich_frame
from tests.support.servers import Server

# Real names, so that requests get past the look-up of a run.
CONFIG = """
[dictionaries.runs]
values = ["base", "run"]

[parameters]
"path.run" = { dictionary = "runs", probability = 0.8 }
"query.baseline" = { dictionary = "runs", probability = 0.8 }
"query.candidate" = { dictionary = "runs", probability = 0.8 }
"body.run" = { dictionary = "runs", probability = 0.8 }
"body.candidate" = { dictionary = "runs", probability = 0.8 }
"query.project" = { dictionary = "projects", probability = 0.8 }

[dictionaries.projects]
values = ["default"]
"""


@pytest.mark.slow
def test_no_request_gets_a_5xx_or_an_undescribed_answer(database_url, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    env = {"LAYERDIFF_DATABASE_URL": database_url}
    # With no worker, nothing calls the webhook addresses that the fuzzer makes up.
    with Server(tmp_path / "server", "--no-worker", env=env) as server:
        for name in ("base", "run"):
            server.send([rich_frame(name)])
        server.http.put("/api/v1/baseline", json={"run": "base"}).raise_for_status()
        command = [
            *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
            *(
                "run",
                f"{server.url}/openapi.json",
                f"--header=Authorization: Bearer {server.token}",
            ),
            "--checks=not_a_server_error,status_code_conformance,response_schema_conformance",
            *("--phases=fuzzing", "--max-examples=12", "--seed=1", "--generation-database=none"),
            *("--max-redirects=0", "--no-color"),
        ]
        destructive = "^(delete_run|prune|clear_baseline)$"  # last, or they would empty the store
        for choice in ("exclude", "include"):
            done = subprocess.run(
                [*command, f"--{choice}-operation-id-regex={destructive}"],
                cwd=tmp_path,
                env={"NO_PROXY": "127.0.0.1"},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, (
                done.stdout[-6000:] + done.stderr + server.log_text()[-3000:]
            )
        assert "Traceback" not in server.log_text()
