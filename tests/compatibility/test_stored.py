"""What every later version must still open. Never regenerate the files in stored/."""

import gzip
import shutil
from pathlib import Path

import pytest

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
        layers = api.ok("GET", "compare", baseline="bad", candidate="bad")["layers"]
        assert {layer["identical"] for layer in layers} == {True}
        for part in ("checks", "metrics", "gradients", "tensors"):
            assert api.ok("GET", f"runs/rich/{part}", project="other")["items"]


def test_a_store_of_schema_5_opens_and_its_reports_get_reasons(tmp_path):
    """It has the runs of spool-1, a gate, a read token, and reports with no reasons."""
    database = gzip.decompress((STORED / "schema-0005.db.gz").read_bytes())
    (tmp_path / "layerdiff.db").write_bytes(database)
    with Api(Services(Store.open(tmp_path))) as api:
        reader = api.stranger("ld_peSjv0iE09EIanmoY0AvpluyJuVtskIrpXmAfFkUDos")
        assert reader.get("/api/v1/reports").json()["items"]
        assert len(reader.get("/api/v1/runs").json()["items"]) == 2
        assert api.ok("GET", "settings")["options"]["gates"]["max_kl"] == 0.5
        api.catch_up()
        report = reader.get("/api/v1/compare?candidate=bfloat16").json()
        assert [each["module"] for each in report["culprits"]] == ["model.layers.0.mlp.up_proj"]
        assert "culprit" in [reason["code"] for reason in report["reasons"]]
        assert reader.get("/api/v1/runs/bfloat16/export").status_code == 403
        assert api.ok("GET", "runs/bfloat16/audit")["reasons"]


def test_an_exported_run_of_the_first_format_imports(api):
    run = api.post("/api/v1/import", content=(STORED / "format-1.ldrun").read_bytes()).json()
    assert (run["name"], run["project"], run["tokens"]) == ("rich", "other", 4)
    assert api.ok("GET", "runs/rich/tensors", project="other")["total"] == 2


@pytest.mark.parametrize("spool", ["spool-1", "spool-2"])
def test_a_spool_of_each_format_is_taken_in(tmp_path, monkeypatch, spool):
    """The agent's own frames of a small Llama: in bfloat16, one projection's output is doubled."""
    shutil.copytree(STORED / spool, tmp_path / "old" / "spool")
    monkeypatch.setenv("LAYERDIFF_DIR", str(tmp_path / "old"))
    with Client() as client:
        report = client.compare("float32", "bfloat16")
        assert client.tensors("bfloat16")
    assert [culprit.module for culprit in report.culprits] == ["model.layers.0.mlp.up_proj"]
    assert report.coverage.tokens_compared == 6


def test_an_older_agent_still_streams_and_its_runs_compare_with_newer_ones(api):
    for path in sorted(STORED.glob("spool-?/*/*.ldf")):
        assert api.post("/api/v1/frames", content=path.read_bytes()).is_success
    runs = api.ok("GET", "runs")["items"]
    first, second = (run["id"] for run in runs if run["name"] == "bfloat16")
    assert api.ok("GET", "compare", baseline=first, candidate=second)["verdict"] == "identical"
