"""What every later version must still open. Never regenerate the files in stored/."""

import gzip
import shutil
from pathlib import Path

from layerdiff_client import Client
from layerdiff_server.services import Services
from layerdiff_server.store.store import Store
from tests.server.harness import Api

STORED = Path(__file__).with_name("stored")
STORED_TOKEN = "ld_Wis4Ntbjny9RVoMvdIffFtDBJAnPLFQG2jCMafrP4qk"  # opens nothing but the fixture


def test_a_store_with_the_first_schema_opens(tmp_path):
    database = gzip.decompress((STORED / "schema-0001.db.gz").read_bytes())
    (tmp_path / "layerdiff.db").write_bytes(database)
    with Api(Services(Store.open(tmp_path))) as api:
        api.catch_up()
        (item,) = api.stranger(STORED_TOKEN).get("/api/v1/regressions").json()["items"]
        assert (item["run"], item["tags"]) == ("bad", ["nightly"])
        assert [culprit["module"] for culprit in item["culprits"]] == ["layers.1"]
        assert api.ok("GET", "compare", baseline="bad", candidate="bad")["verdict"] == "identical"
        for part in ("checks", "metrics", "gradients", "tensors"):
            assert api.ok("GET", f"runs/rich/{part}", project="other")["items"]


def test_an_exported_run_of_the_first_format_imports(api):
    run = api.post("/api/v1/import", content=(STORED / "format-1.ldrun").read_bytes()).json()
    assert (run["name"], run["project"], run["tokens"]) == ("rich", "other", 4)
    assert api.ok("GET", "runs/rich/tensors", project="other")["total"] == 2


def test_a_spool_of_the_first_format_is_taken_in(tmp_path, monkeypatch):
    """The agent's own frames of a small Llama: in bfloat16, one projection's output is doubled."""
    shutil.copytree(STORED / "spool-1", tmp_path / "old" / "spool")
    monkeypatch.setenv("LAYERDIFF_DIR", str(tmp_path / "old"))
    with Client() as client:
        report = client.compare("float32", "bfloat16")
        assert client.tensors("bfloat16")
    assert [culprit.module for culprit in report.culprits] == ["model.layers.0.mlp.up_proj"]
    assert report.coverage.tokens_compared == 6
