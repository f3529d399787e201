"""What programs may rely on. Lines are only ever added to surface.txt."""

import re
from pathlib import Path

from tests.compatibility.surface import PINNED, surface

DOCS = Path(__file__).parents[2] / "docs"


def test_the_public_names_are_the_pinned_ones(sqlite_api):
    found, pinned = surface(sqlite_api.app.openapi()), set(PINNED.read_text().splitlines())
    assert pinned - found == set(), "A released name is gone or has moved."
    assert found - pinned == set(), "To release these, run: python -m tests.compatibility.surface"


def test_the_routes_are_those_that_the_manual_lists(sqlite_api):
    table = re.findall(
        r"^\| `([A-Z]+) (/\S+)` \|", (DOCS / "rest-api.md").read_text(), re.MULTILINE
    )
    listed = {(method.lower(), f"/api/v1{path}") for method, path in table}
    listed |= {("get", path) for path in ("/healthz", "/readyz", "/metrics")}
    paths = sqlite_api.app.openapi()["paths"]
    assert {(method, path) for path, item in paths.items() for method in item} == listed
