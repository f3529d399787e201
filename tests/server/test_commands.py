import json
import re
import socket
import stat
import subprocess
import sys

import httpx
import pytest

from layerdiff_cli import main
from layerdiff_core.config import settings
from layerdiff_core.format import spool
from layerdiff_core.format.codec import encode_frame
from layerdiff_server.local import local_client
from tests.support.servers import Server, wait_for
from tests.support.synthetic import synthetic_frames


def spool_run(directory, name, **how):
    for frame in synthetic_frames(name, **how):
        path = spool.frame_path(directory, frame.run.id, *frame.key)
        spool.write_atomically(path, encode_frame(frame))
    return path


def test_serve_takes_in_the_spool_judges_runs_and_keeps_tokens_out_of_its_log(tmp_path):
    store = tmp_path / "served"
    spool_run(store, "base")
    with Server(store, "--access-log", token=None) as server:
        for name in ("token", "layerdiff.db"):
            assert stat.S_IMODE((store / name).stat().st_mode) == 0o600
        assert server.http.put("/api/v1/baseline", json={"run": "base"}).status_code == 200
        last = spool_run(store, "bad", fault="layers.2")
        wait_for(lambda: not last.exists())
        items = wait_for(lambda: server.http.get("/api/v1/regressions").json()["items"])
        assert items[0]["run"] == "bad"

        link = wait_for(lambda: re.search(r"\S+token=\S+", server.log_text()))[0]
        with httpx.Client(base_url=server.url, trust_env=False) as browser:
            assert [browser.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
            assert browser.get("/api/v1/runs").status_code == 401
            assert [browser.get(link).status_code for _ in range(2)] == [303, 303]
            assert (
                httpx.get(link, trust_env=False).status_code == 401
            )  # for anyone else it is spent
            assert browser.get("/api/v1/runs").status_code == 200
            assert browser.get(f"/compare?token={server.token}").status_code == 303
        assert server.stop() == 0
        assert "GET /api/v1/runs 401" in server.log_text()
        assert server.token not in server.log_text() and "Traceback" not in server.log_text()


def test_a_local_compare_imports_only_what_it_uses():
    for name in ("base", "same"):
        spool_run(settings.store_dir(), name)
    local_client().close()  # only a new store needs Alembic
    program = (
        "import sys; from layerdiff_cli import main\n"
        "code = main(); print(code, *(name for name, found in sys.modules.items() if found))"
    )
    command = [sys.executable, "-c", program, "compare", "base", "same"]
    code, *loaded = subprocess.check_output(command, text=True).splitlines()[-1].split()
    assert code == "0" and "layerdiff_analysis.comparison" in loaded
    unused = {"torch", "alembic", "plotly", "uvicorn", "rich", "click", "layerdiff.recorder"}
    unused |= {f"layerdiff_server.{part}" for part in ("dashboard", "api.runs", "api.ingest")}
    assert not unused.intersection(loaded)
    assert [name for name in loaded if ".verbs." in name] == ["layerdiff_cli.verbs.compare"]


def test_the_local_store_needs_no_server_or_worker():
    store = settings.store_dir()
    spool_run(store, "base")
    spool_run(store, "bad", fault="layers.2")
    torn = spool_run(store, "torn")
    torn.write_bytes(torn.read_bytes()[:-5])
    with local_client() as http:
        runs = http.get("/api/v1/runs").json()["items"]
        assert [run["tokens"] for run in runs if run["spooled"]] == [16, 24, 24]
        job = http.post("/api/v1/comparisons", json={"baseline": "bad", "candidate": "base"}).json()
        wait_for(lambda: http.get(f"/api/v1/comparisons/{job['id']}").json()["state"] == "done")
        http.put("/api/v1/baseline", json={"run": "base"})
        page = http.get("/api/v1/regressions").json()
        assert ([item["run"] for item in page["items"]], page["pending"]) == (["bad"], 0)
        assert page["inconclusive"] == 1  # the torn frame was the last, and so left no gap
    assert list(spool.spooled_frames(store)) == []
    (refused,) = spool.refused_frames(store)
    assert "torn" in spool.refusal_reason(refused)


def test_the_token_verb(capsys):
    assert main(["token", "create", "ci", "--scope", "ingest", "--scope", "READ"]) == 0
    secret = capsys.readouterr().out.strip()
    assert main(["token", "list", "--json"]) == 0
    listing = capsys.readouterr().out
    (token,) = json.loads(listing)["items"]
    assert secret.startswith("ld_") and secret not in listing
    assert token["scopes"] == ["ingest", "read"]
    assert [main(["token", "revoke", token["id"]]) for _ in range(2)] == [0, 2]


def test_the_prune_verb(capsys):
    spool_run(settings.store_dir(), "run")
    for flags, deleted in [
        (["--max-age", "30 Days"], 0),
        (["--max-size", "1kb", "--dry-run"], 1),
        (["--max-size", "1kb"], 1),
        (["--max-size", "1kb"], 0),
    ]:
        assert main(["prune", "--json", *flags]) == 0
        assert len(json.loads(capsys.readouterr().out)["runs"]) == deleted


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["prune"], "--max-age 30d"),
        (["prune", "--max-age", "30"], "Write it as 90min"),
        (["prune", "--max-age", "6M"], "Write 6min or 180d"),
        (["prune", "--max-age", "12 m"], "minutes or months"),
        (["worker", "--max-age", "90M"], "minutes or months"),
        (["worker", "--max-size", "big"], "Write a size"),
        (["serve", "--prefix", "a b"], "plain path"),
        (["serve", "--no-worker", "--max-age", "1d"], "layerdiff worker"),
    ],
)
def test_bad_flags_are_explained(capsys, argv, words):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(argv))
    assert words in capsys.readouterr().err


def test_a_taken_port_is_explained(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 2
    assert "--port" in capsys.readouterr().err
