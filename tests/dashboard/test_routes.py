"""The dashboard's routes without a browser: access, files and bad queries."""

import re

import httpx
import pytest

from layerdiff_server.dashboard import assets, plotly_bundle
from layerdiff_server.dashboard.linking import needed
from layerdiff_server.dashboard.recent import Recent
from tests.support.heatmaps import drawn

PAIR = {"baseline": "base", "candidate": "broken"}


@pytest.mark.parametrize(
    "path", ["/compare", "/api/v1/views/comparison", "/api/v1/export/comparison.html"]
)
def test_data_needs_a_token(site, path):
    response = httpx.get(site.url.rstrip("/") + path, params=PAIR, trust_env=False)
    assert response.status_code == 401


def test_a_page_loads_only_its_own_files_which_browsers_may_keep(site):
    addresses = re.findall(r'(?:src|href)="([^"]+)"', site.http.get("/compare").text)
    assert any(address.endswith("plotly.min.js") for address in addresses)
    for address in (each.removeprefix("/tools/ld/") for each in addresses):
        assert address.startswith("static/")
        assert "immutable" in site.http.get(f"/{address}").headers["cache-control"]
    assert site.http.get("/static/older/icon.svg").headers["cache-control"] == "no-store"
    assert site.http.get(f"/static/{assets.version()}/..%2Fassets.py").status_code == 404


def test_every_script_is_used_and_none_writes_markup():
    sources = assets.sources()
    scripts = {path for path in sources if path.endswith(".js")}
    used = {each for entry in scripts & set(assets.files()) for each in needed(entry, sources)}
    assert used == scripts
    writes_markup = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write")
    assert [path for path in scripts if writes_markup.search(sources[path])] == []


def test_plotly_is_cut_to_the_traces_that_the_pages_draw(page):
    page.goto("compare?baseline=base&candidate=broken")
    drawn(page)
    assert set(page.evaluate("Object.keys(Plotly.PlotSchema.get().traces)")) == {
        "scatter",
        *plotly_bundle.TRACES,
    }
    served = assets.files()[assets.PLOTLY]
    assert len(served) < len(plotly_bundle.installed()) / 3
    assert b"Licensed under the MIT license" in served and b"Bundled license" in served


@pytest.mark.parametrize("landmark", [b".register([", b'name:"heatmap"', b'{"use strict";'])
def test_a_bundle_of_another_shape_is_served_whole(landmark):
    bundle = plotly_bundle.installed().replace(landmark, landmark.upper())
    assert plotly_bundle.trimmed(bundle) is bundle


@pytest.mark.parametrize(
    ("view", "query", "status", "advice"),
    [
        ("comparison/heatmap", {"metric": "snr"}, 422, "snr_db"),
        ("comparison/heatmap", {"metric": "cosine", "error": "added"}, 422, "rel_l2"),
        ("comparison/heatmap", {"x": "ten"}, 422, "x"),
        ("comparison/heatmap", {"width": 10**9}, 422, "width"),
        ("comparison/heatmap", {"baseline": "nan"}, 409, "not been compared"),
        ("module/series", {"module": "blocks.5.mpl"}, 404, '"blocks.5.mlp"'),
        ("run", {"run": "brokn"}, 404, '"broken"'),
    ],
)
def test_a_bad_query_names_the_fix(site, view, query, status, advice):
    response = site.http.get(f"/api/v1/views/{view}", params=PAIR | query)
    assert response.status_code == status
    assert advice in response.json()["detail"]


@pytest.mark.parametrize(
    ("view", "query"),
    [
        ("comparison/cell", {"row": 2000, "column": 2000}),
        ("module/series", {"module": "head", "request": "none", "at": 10**30}),
        ("gradients", {"parameter": "none"}),
        ("gradients/heatmap", {}),
        ("gradients/cell", {"row": 0, "column": 0}),
        ("metrics", {"name": "none", "beside": "broken"}),
        ("history", {"module": "none", "offset": 3}),
    ],
)
def test_asking_for_what_is_not_there_is_no_error(site, view, query):
    response = site.http.get(f"/api/v1/views/{view}", params={**PAIR, "run": "same", **query})
    assert response.status_code == 200
    assert not re.search(r"\b(NaN|Infinity)\b", response.text)


def test_the_cache_drops_the_least_recently_used_beyond_its_weight():
    cache, built = Recent(5, len), []
    for key in ("aa", "bb", "aa", "cc", "aa", "bb", "too heavy", "too heavy"):
        assert cache.get(key, lambda key=key: built.append(key) or key) == key
    assert built == ["aa", "bb", "cc", "bb", "too heavy", "too heavy"]
