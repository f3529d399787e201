"""From the verdict to the faulty element, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from layerdiff_analysis.tile import CellState
from tests.support.block_runs import add_error, block_frames
from tests.support.browser import LAPTOP, watch
from tests.support.heatmaps import cell_centre, drawn, row_names, trace

BROKEN = "compare?baseline=base&candidate=broken"
CULPRIT = "blocks.5.mlp"


def test_a_link_with_a_token_signs_in_and_shows_where_the_error_starts(context, site):
    with context.browser.new_context(viewport=LAPTOP) as fresh:
        page = fresh.new_page()
        faults = watch(page, site.url)
        address = f"{site.url.rstrip('/')}/{BROKEN}"
        response = page.goto(f"{address}&token={site.token}")
        assert page.url == address
        policy = response.headers["content-security-policy"]
        assert "script-src 'self';" in policy
        assert CULPRIT in page.locator("#culprits").inner_text()
        expect(page.locator("#verdict")).to_contain_text("Regression")

        row = row_names(page).index(CULPRIT)
        states, values = trace(page, "states"), trace(page)
        assert {state for line in states[:row] for state in line} == {CellState.IDENTICAL}
        assert [value is not None for value in values[row][:6]] == [False] * 4 + [True] * 2
        expect(page.locator(".row-label.culprit")).to_have_text(CULPRIT)
        expect(page.locator(".depth .scatterlayer .trace").first).to_be_attached()
        expect(page.locator(".kl-label")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert faults == []


def test_the_verdict_does_not_wait_for_plotly(page):
    held = []
    page.route("**/plotly.min.js", lambda route: held.append(route))
    page.goto(BROKEN, wait_until="commit")
    expect(page.locator("#culprits")).to_contain_text(CULPRIT)
    assert page.evaluate("typeof Plotly") == "undefined"
    page.unroute_all()
    drawn(page)


def test_every_choice_is_in_the_address_and_comes_back_from_it(page):
    page.goto(BROKEN)
    page.get_by_role("button", name="Added here").click()
    levels = dict(zip(row_names(page), (line[12] or 0 for line in trace(page)), strict=True))
    assert levels[CULPRIT] > 2 * levels["head"]

    page.get_by_label("Metric").select_option("snr_db")
    page.get_by_label("Request").select_option("w-second")
    page.get_by_label("Phase").select_option("decode")
    page.get_by_label("Context").select_option("w=1")
    page.get_by_title("blocks.2", exact=True).click()
    before = row_names(page), trace(page)
    assert "blocks.2.norm" in before[0]
    assert len(before[1][0]) == 2  # decode steps 1 and 3 of one request

    page.reload()
    assert (row_names(page), trace(page)) == before
    expect(page.locator(".legend")).to_contain_text("SNR of the added error")
    expect(page.locator(".legend")).to_contain_text("estimate")
    page.go_back()
    expect(page.get_by_title("blocks.2.norm")).to_have_count(0)


@pytest.mark.slow
def test_views_filters_and_keys(page):
    page.goto(BROKEN)
    page.get_by_role("button", name="Steps").click()
    assert len(trace(page)[0]) == 4
    page.keyboard.press("v")
    drawn(page)
    expect(page.locator(".stage g.xtick")).to_have_text(["norm", "attention", "mlp", "(itself)"])
    page.keyboard.press("v")
    page.keyboard.press("f")
    assert len(row_names(page)) == 58

    page.keyboard.press("/")
    page.keyboard.type("layers:4-5&mlp")
    expect(page.locator(".row-label")).to_have_text(["blocks.4.mlp", CULPRIT])
    page.keyboard.type("x")
    page.get_by_role("button", name="Clear the filters").click()
    expect(page.get_by_label("Filter modules")).to_have_value("")
    drawn(page)

    page.keyboard.press("t")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.keyboard.press("t")
    for key in ("g", "ArrowRight", "Shift+ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".tooltip")).to_contain_text("w10")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(CULPRIT)


def test_hover_zoom_and_click_through_to_the_elements(page):
    page.goto(BROKEN)
    page.mouse.move(*cell_centre(page, CULPRIT, 7))
    expect(page.locator(".tooltip")).to_contain_text("w7position 7 · step 0 · prefill")
    expect(page.locator(".tooltip")).to_contain_text(re.compile(r"Relative L2 error≈ \d+%"))

    start, end = cell_centre(page, CULPRIT, 5), cell_centre(page, CULPRIT, 9)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end)
    page.mouse.up()
    expect(page).to_have_url(re.compile("x=5-10"))
    assert len(trace(page)[0]) == 5

    page.mouse.click(*cell_centre(page, CULPRIT, 1))
    expect(page.locator("h1")).to_have_text(CULPRIT)
    expect(page.locator(".card", has_text="Chosen token").locator(".token")).to_have_text("w6")
    flow = page.locator(".card", has_text="Inputs and consumers")
    expect(flow).to_contain_text("Inputblocks.5.attention")
    expect(flow).to_contain_text("Consumerblocks.6.norm")
    assert len(trace(page)[0]) == 64
    expect(page.locator(".card", has_text="Worst elements").locator("tbody tr")).to_have_count(12)

    flow.get_by_role("link", name="blocks.5.attention").click()
    expect(page.locator(".snippet")).to_contain_text("LAYERDIFF_FULL=blocks.5.attention")


def test_nan_and_identical_runs(page):
    page.goto("compare?candidate=nan")
    expect(page.locator("#culprits")).to_contain_text("blocks.8.attention")
    states = trace(page, "states")[row_names(page).index("blocks.8.attention")]
    assert [i for i, state in enumerate(states) if state == CellState.NONFINITE] == [11, 24]
    page.goto("compare?candidate=same")
    expect(page.locator("#verdict")).to_contain_text("Identical")
    expect(page.locator("#culprits")).to_have_text("No module adds error of its own.")


def test_a_running_job_updates_its_page(page, site):
    site.send(block_frames("base", project="live"))
    first, *rest = block_frames("job", {CULPRIT: add_error(10)}, project="live")
    site.send([first])
    page.goto("compare?project=live&baseline=base&candidate=job")
    assert len(trace(page)[0]) == 20
    expect(page.locator("#culprits")).not_to_contain_text(CULPRIT)
    site.send(rest)
    expect(page.locator("#culprits")).to_contain_text(CULPRIT)
    expect(page.locator(".stage g.xtick")).to_have_count(26)


def test_a_wrong_name_says_what_to_do(page):
    page.goto("compare?baseline=bsae&candidate=broken")
    expect(page.get_by_role("alert")).to_contain_text('Closest: "base"')
    page.faults[:] = [fault for fault in page.faults if "404" not in fault]  # Chromium logs it


@pytest.mark.slow
def test_the_export_works_with_no_server(page, context, tmp_path):
    page.goto(BROKEN)
    served = row_names(page), trace(page)
    page.get_by_text("Export").click()
    with page.expect_download() as download:
        page.get_by_text("with prompts and command lines").click()
    download.value.save_as(tmp_path / "saved.html")

    with context.browser.new_context(viewport=LAPTOP, offline=True) as offline:
        saved = offline.new_page()
        faults = watch(saved, (tmp_path / "saved.html").as_uri())
        saved.goto((tmp_path / "saved.html").as_uri())
        expect(saved.locator("#culprits")).to_contain_text(CULPRIT)
        assert row_names(saved) == served[0]
        row = served[0].index(CULPRIT)
        assert [v is None for v in trace(saved)[row]] == [v is None for v in served[1][row]]
        saved.get_by_title("blocks.2", exact=True).click()
        assert "blocks.2.norm" in row_names(saved)
        saved.get_by_label("Metric").select_option("angle_deg")
        saved.mouse.move(*cell_centre(saved, CULPRIT, 7))
        expect(saved.locator(".tooltip")).to_contain_text(re.compile(r"w7.*Angle≈ \d+"))
        assert faults == []
