"""No picture hides a fault, and no page shows what is wrong, gone or out of reach."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from layerdiff_core.render.numbers import marked
from layerdiff_server.dashboard.grid.elements import inspect_elements
from layerdiff_server.dashboard.grid.query import GridQuery
from tests.support.block_runs import KEPT_WHOLE, block_frames, set_element, traffic_frames
from tests.support.heatmaps import card, cell_centre, drawn, row_names, trace

PAIR = "baseline=base&candidate=broken"


@pytest.mark.slow
def test_one_bad_token_among_many_has_a_marker(page, project):
    project("base", prompt=60, baseline=True)
    project("one", {KEPT_WHOLE: set_element(30, 3, 90.0)}, prompt=60)
    page.goto(f"module?project={project.name}&candidate=one&module={KEPT_WHOLE}")
    chart = page.locator(".card", has_text="Error by position").locator(".chart")
    chart.locator(".scatterlayer .trace").first.wait_for(state="attached")
    circles = chart.locator(".point[d*=A]")
    sizes = circles.evaluate_all("points => points.map(point => point.getBBox().width)")
    assert sum(size > 0 for size in sizes) == 4  # total and added error, in two requests


@pytest.mark.slow
def test_a_module_that_is_handed_nan_is_not_drawn_as_clean(page, site, project):
    project("base", baseline=True)
    project("nan", {"blocks.8.norm": lambda hidden, _: hidden * np.nan})
    page.goto(f"compare?project={project.name}&candidate=nan&error=added")
    assert set(trace(page)[row_names(page).index("blocks.8.mlp")]) == {None}
    page.mouse.move(*cell_centre(page, "blocks.8.mlp", 3))
    expect(page.locator(".tooltip")).to_contain_text(re.compile("prefill.*NaN or Inf"))
    expect(page.locator(".tooltip")).not_to_contain_text("Angle")
    query = {"project": project.name, "candidate": "nan", "module": "blocks.8.mlp"}
    series = site.http.get("/api/v1/views/module/series", params=query).json()
    assert set(series["candidate_norm"] + series["candidate_max"]) == {None}  # and not 0
    assert all(series["baseline_norm"])


def test_an_output_with_nan_does_not_read_as_agreeing(page):
    page.goto("compare?baseline=base&candidate=nan")
    expect(page.locator(".verdict .figures")).to_contain_text("Outputs with NaN or Inf2")
    expect(page.locator(".verdict .figures")).not_to_contain_text("Same top token")
    expect(card(page, "Output")).to_contain_text("leave out 2 tokens")


def test_with_inf_the_worst_elements_are_the_first_of_those_and_the_largest_others():
    baseline, candidate = np.zeros((2, 9, 40), np.float32)
    candidate[5:, :] = np.inf
    candidate[0, :20] = np.arange(20)
    view = inspect_elements(baseline, candidate, np.arange(9), [""] * 9, GridQuery())
    places = [(each.position, each.channel) for each in view.worst]
    assert places == [(5, n) for n in range(4)] + [(0, n) for n in range(19, 11, -1)]


def test_prompts_with_no_id_are_separate_requests_in_a_comparison(site, project):
    for name in ("base", "again"):
        site.send(traffic_frames(name, (), project=project.name, steps=3, requests=False))
    query = {"project": project.name, "baseline": "base", "candidate": "again"}
    site.http.get("/api/v1/compare", params=query).raise_for_status()
    view = site.http.get("/api/v1/views/comparison", params=query).json()
    assert view["facets"]["requests"] == [f"step {step}, sequence 0" for step in range(3)]


@pytest.mark.slow
def test_the_way_back_from_a_module_keeps_the_zoom_and_the_unfolded_blocks(page):
    page.goto(f"compare?{PAIR}&x=5-10&y=1-12&flip=blocks.2")
    before = row_names(page), trace(page)
    page.locator("#culprits a").click()
    assert len(trace(page)[0]) == 64  # its own map is not zoomed
    page.get_by_role("link", name="Next").click()
    page.get_by_role("link", name="against").click()
    page.locator("#verdict").wait_for()
    assert (row_names(page), trace(page)) == before
    assert "x=5-10" in page.locator(".menu a", has_text="one HTML").get_attribute("href")


def test_the_page_rounds_as_the_terminal_does(page):
    values = [0.00035, 0.00123456, 0.0456, 0.123456, 0.9998, 1.5, 30.44, 3012.6]
    metrics = ["rel_l2", "own_error", "gain", "snr_db", "cosine", "kl", "harm", "top1"]
    cases = [[value, "exact", metric] for metric in metrics for value in values]
    page.goto("./")
    script = """cases => {
      const { measured } = $modules["lib/format.js"];
      return cases.map((each) => measured(...each).replace("×", "x"));
    }"""
    expected = [marked(metric, value, "exact") for value, _, metric in cases]
    assert page.evaluate(script, cases) == expected


@pytest.mark.slow
def test_a_link_to_another_projects_run_and_its_deletion(page, site, project):
    run = site.send(traffic_frames("short-lived", (), project=project.name, steps=2))
    page.clock.install()
    page.goto(f"run?run={run}")
    drawn(page)
    expect(page.get_by_label("Project")).to_have_value(project.name)
    site.http.delete(f"/api/v1/runs/{run}").raise_for_status()
    page.clock.run_for(9000)
    expect(page.get_by_role("alert")).to_contain_text("deleted")
    assert "short-lived" not in page.content() and "blocks" not in page.content()
    page.faults[:] = [fault for fault in page.faults if "404" not in fault]  # Chromium logs it


def test_a_revoked_link_is_told_even_when_signed_in(page, site):
    made = site.http.post("/api/v1/tokens", json={"name": "n", "scopes": ["read"]}).json()
    site.http.delete(f"/api/v1/tokens/{made['id']}").raise_for_status()
    page.goto(f"run?run=base&token={made['token']}")
    expect(page.locator("form")).to_contain_text("wrong or revoked")
    page.get_by_role("link", name="Go on").click()
    expect(page.locator("h1")).to_have_text("base")
    page.faults[:] = [fault for fault in page.faults if "401" not in fault]


def test_the_empty_page_says_where_the_token_is(page):
    page.goto("./?project=unused")
    expect(page.locator(".empty")).to_contain_text("the LAYERDIFF_TOKEN that it was started with")


@pytest.mark.slow
def test_no_page_scrolls_sideways_on_a_phone(page, site, project):
    name = "a_long_name_with_no_place_to_break_" * 3
    project("base", baseline=True, head=name)
    project(name, {name: set_element(4, 3, 90.0)}, head=name, tags=[name])
    site.send(
        block_frames("nan", {"blocks.1.mlp": set_element(4, 3, np.nan)}, project=project.name)
    )
    page.set_viewport_size({"width": 390, "height": 800})
    pages = {
        "./?": "td.name",
        "history?": "g.xtick",
        "run?run=nan&": ".heatmaplayer image",
        f"compare?candidate={name}&": ".depth .trace",
        f"module?candidate={name}&module={name}&": ".snippet",
    }
    for path, last_drawn in pages.items():
        page.goto(f"{path}project={project.name}")
        page.locator(last_drawn).first.wait_for(state="attached")
        for menu in page.locator("details.menu").all():
            menu.evaluate("menu => menu.open = true")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
