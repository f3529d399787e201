"""The list of runs, one run alone, and history, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from layerdiff_analysis.tile import CellState
from tests.support.block_runs import add_error, block_frames
from tests.support.heatmaps import cell_centre, row_names, trace


def row(page, name):
    return page.locator("tbody tr", has=page.get_by_role("link", name=name, exact=True))


def curves(page, title):
    chart = page.locator(".card", has=page.get_by_role("heading", name=title)).locator(".chart")
    chart.locator(".scatterlayer .trace").first.wait_for(state="attached")
    return chart.evaluate("chart => Object.fromEntries(chart.data.map(t => [t.name, t.y]))")


def test_search_filter_and_pick_two(page):
    page.goto("./")
    expect(row(page, "base")).to_contain_text("Baseline")
    expect(row(page, "same")).to_contain_text("Identical")
    expect(row(page, "broken")).to_contain_text("blocks.5.mlp")
    page.get_by_label("Choose broken").check()

    page.get_by_label("Verdict").select_option("regression")
    expect(page.locator("td.name > a")).to_have_text(["nan", "broken"])
    page.get_by_label("Verdict").select_option("")
    row(page, "same").get_by_role("button", name="main").click()
    expect(page.locator("td.name > a")).to_have_text(["same", "base"])
    page.get_by_role("searchbox").fill("SAM")
    expect(page.locator("td.name > a")).to_have_text(["same"])

    page.get_by_label("Choose same").check()
    page.get_by_role("link", name="Compare").click()
    expect(page.locator("h1")).to_have_text("broken against same")
    expect(page.locator("#culprits")).to_contain_text("blocks.5.mlp")


def test_from_an_empty_project_to_a_verdict(page, site):
    page.goto("./?project=new one")
    lines = page.locator(".snippet code")
    expect(lines).to_contain_text(f"LAYERDIFF_SERVER={site.url.rstrip('/')}")
    expect(lines).to_contain_text("LAYERDIFF_PROJECT='new one'")

    site.send(block_frames("old", project="new one"))
    site.send(block_frames("bad", {"head": add_error()}, project="new one"))
    row(page, "old").get_by_role("button", name="Set baseline").click()
    page.get_by_role("dialog").get_by_role("button", name="Set baseline").click()
    expect(row(page, "bad")).to_contain_text("Regression")

    row(page, "bad").get_by_role("button", name="Tags").click()
    page.get_by_role("textbox", name="Tags").fill(" gpu ,commit=1f,")
    page.keyboard.press("Enter")
    expect(row(page, "bad").locator(".chip")).to_have_text(["commit=1f", "gpu"])

    row(page, "bad").get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.locator("td.name > a")).to_have_text(["old"])
    assert site.http.get("/api/v1/runs", params={"project": "new one"}).json()["total"] == 1


def test_a_run_alone_jumps_to_its_first_nan(page):
    page.goto("run?run=nan&metric=float16&modules=head")
    assert row_names(page) == ["head"]
    expect(page.locator(".legend")).to_contain_text("float16 headroom")
    page.get_by_role("button", name="Jump to it").click()
    expect(page.locator(".tooltip")).to_contain_text("blocks.8.attentionw11position 11 · step 2")
    expect(page.locator(".tooltip")).to_contain_text("NaN and Inf1.56%")
    states, place = trace(page, "states"), row_names(page).index("blocks.8.attention")
    assert (states[place - 1][11], states[place][11]) == (None, CellState.NONFINITE)

    with page.expect_response("**/views/run/heatmap?*"):
        page.set_viewport_size({"width": 1200, "height": page.viewport_size["height"]})
    expect(page.locator(".heatmap")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".tooltip")).to_be_visible()
    expect(page.locator(".tooltip")).to_contain_text("blocks.8.attentionw11position 11 · step 2")


@pytest.mark.slow
def test_checks_metrics_and_gradients(page):
    page.goto("run?run=broken&tab=checks")
    expect(page.locator("tbody tr").first).to_contain_text("failedshadowblocks.2.mlp")
    page.get_by_role("button", name="Passed").click()
    expect(page.locator("tbody .badge")).to_have_text(["passed"] * 4)

    page.get_by_role("link", name="Custom metrics").click()
    assert curves(page, "By module") == {"broken": [0, 1, 2.25, 3], "base": [0, 1, 2, 3]}

    page.get_by_role("link", name="Gradients").click()
    opposite = curves(page, "Share of opposite signs")["base"]
    assert opposite[:2] == [0, 0] and min(opposite[2:]) > 0.05
    page.get_by_label("Metric").select_option("signs")
    differing = [[value is not None for value in line] for line in trace(page)]
    assert differing == [[False] * 4, [False] * 4, [False, False, True, True], [False] * 4]
    page.mouse.click(*cell_centre(page, "blocks.1.mlp.weight", 0))
    expect(page.get_by_label("Parameter")).to_have_value("blocks.1.mlp.weight")


def test_history_names_the_run_that_broke_it(page):
    page.goto("history")
    expect(page.locator(".notice")).to_have_text(
        "The latest regression starts with nan, after broken. At fault: blocks.8.attention"
    )
    expect(page.locator("g.xtick")).to_have_text(["base", "same", "broken", "nan"])
    expect(row(page, "broken")).to_contain_text(re.compile(r"≈ \d\d%"))
    page.get_by_label("Module").select_option("blocks.4.mlp")
    expect(row(page, "broken")).to_contain_text("identical")
