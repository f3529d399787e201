"""What every later version must still open and answer. Never regenerate the files in stored/."""

import gzip
import re
from pathlib import Path

from layerdiff_server.services import Services
from layerdiff_server.store.store import Store
from tests.server.harness import Api

STORED = Path(__file__).with_name("stored")
DOCS = Path(__file__).parents[2] / "docs"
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


def test_the_routes_are_those_that_the_manual_lists(sqlite_api):
    table = re.findall(
        r"^\| `([A-Z]+) (/\S+)` \|", (DOCS / "rest-api.md").read_text(), re.MULTILINE
    )
    listed = {(method.lower(), f"/api/v1{path}") for method, path in table}
    listed |= {("get", path) for path in ("/healthz", "/readyz", "/metrics")}
    paths = sqlite_api.app.openapi()["paths"]
    assert {(method, path) for path, item in paths.items() for method in item} == listed
