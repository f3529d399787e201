"""Names, tags, context and tokens stay text on every page and in the export."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.support.block_runs import add_error, block_frames, with_results
from tests.support.browser import watch
from tests.support.heatmaps import cell_centre, drawn

# Plotly itself honours <a>, <b> and %{...}, so short texts lead with those.
MARKUP = "<b>%{y}</b></script><a href='#'>x</a><img src=x onerror=alert(1)>\"&amp;/"
MODULE = f"head{MARKUP}"
RUN = {"project": MARKUP, "run": MARKUP}
PAIR = {"project": MARKUP, "candidate": MARKUP}
INJECTED = "img, a[href='#'], b, svg a, svg tspan[style*=bold]"


@pytest.fixture(scope="module", autouse=True)
def runs(site):
    shared = {"project": MARKUP, "tags": [MARKUP], "word": MARKUP, "head": MODULE}
    site.send(with_results(block_frames("base", **shared), word=MARKUP))
    site.send(
        with_results(block_frames(MARKUP, {MODULE: add_error()}, **shared), drift=1, word=MARKUP)
    )
    site.http.put("/api/v1/baseline", params={"project": MARKUP}, json={"run": "base"})
    site.http.get("/api/v1/compare", params=PAIR).raise_for_status()


@pytest.mark.parametrize(
    ("path", "query", "place"),
    [
        ("./", {"project": MARKUP}, "td.name .chip"),
        ("history", {"project": MARKUP}, "g.xtick"),
        ("module", {**PAIR, "module": MODULE}, ".token"),
        ("run", {**RUN, "tab": "checks"}, "tbody"),
        ("run", {**RUN, "tab": "metrics"}, ".legendtext"),
    ],
)
def test_pages(page, path, query, place):
    page.goto(f"{path}?{urlencode(query)}")
    expect(page.locator(place, has_text="<b>%{y}</b>").first).to_be_visible()
    expect(page.locator(INJECTED)).to_have_count(0)


def check_comparison(page):
    expect(page.locator("h1")).to_have_text(f"{MARKUP} against base")
    expect(page.locator("#culprits")).to_contain_text(MODULE)
    drawn(page)
    expect(page.locator(".stage g.xtick").first).to_contain_text("<b>%{y}")
    page.mouse.move(*cell_centre(page, MODULE, 3))
    expect(page.locator(".tooltip .token")).to_have_text(f"{MARKUP}3")
    expect(page.locator(INJECTED)).to_have_count(0)


def test_comparison(page):
    page.goto(f"compare?{urlencode(PAIR)}")
    check_comparison(page)
    page.get_by_label("Request").select_option(f"{MARKUP}-second")
    expect(page.locator(".stage g.xtick")).to_have_count(13)


def test_export(context, site, tmp_path):
    path = tmp_path / "saved.html"
    query = PAIR | {"with_prompts": True}
    path.write_bytes(site.http.get("/api/v1/export/comparison.html", params=query).content)
    with context.new_page() as page:
        faults = watch(page, path.as_uri())
        page.goto(path.as_uri())
        check_comparison(page)
        assert faults == []
