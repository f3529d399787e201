"""Audits, checks, isolations and gates in a real browser, each reached from the home page."""

import copy
import re

import pytest
from playwright.sync_api import expect
from sqlalchemy import create_engine, text

from layerdiff_client import Client
from tests.support.block_runs import KEPT_WHOLE, add_error, traffic_frames
from tests.support.heatmaps import card, coloured_columns, drawn, row_names, trace

AUDIT = 'options={"audit":"copies"}'
CONDITIONS = [
    {"name": "batch_of_16", "tokens": 512, "tokens_wrong": 200, "description": "16 at once"},
    {"name": "cache_hit", "tokens": 64},
    {"name": "preemption", "tokens": 0},
]


@pytest.mark.slow
def test_an_audit_colours_and_lists_only_what_disagrees(page, site, project):
    site.send(traffic_frames("live", {3, 6}, project=project.name))
    site.http.get("/api/v1/runs/live/audit", params={"project": project.name}).raise_for_status()
    page.goto(f"./?project={project.name}")
    expect(page.locator(".reports li")).to_contain_text(re.compile(f"Regression.*{KEPT_WHOLE}"))
    page.get_by_role("link", name="Audit of live").click()
    page.get_by_role("button", name="Steps").click()
    drawn(page)
    steps = page.locator(".stage g.xtick").all_text_contents()
    assert [steps[n] for n in coloured_columns(page)] == ["3", "6"] and len(steps) == 8

    expect(page.locator(".verdict .figures")).to_contain_text("Distinct tokens10")
    rows = card(page, "Touched requests").locator("tbody tr")
    expect(rows).to_have_text([re.compile(rf"\d\d:\d\d:\d\d.*request-{n}") for n in (3, 6)])
    rows.last.get_by_role("button", name="Show alone").click()
    expect(page.locator(".stage g.xtick")).to_have_text(["6"])
    page.locator("#culprits a").click()
    page.get_by_role("link", name="← Audit of live").click()
    rows.first.get_by_role("link").click()
    expect(page.get_by_label("Request")).to_have_value("request-3")
    expect(page.locator(".reports li")).to_contain_text("Audit of live")


@pytest.mark.slow
def test_the_window_of_time_is_in_the_address_and_an_age_is_resolved_once(page, site, project):
    site.send(traffic_frames("live", {1}, project=project.name, requests=False))
    page.goto(f"run?project={project.name}&run=live&view=time")
    assert len(coloured_columns(page)) == 8 < len(trace(page)[0]) / 10  # pauses are gaps
    expect(page.locator(".stage g.xtick").first).to_have_text(re.compile(r"\d\d:\d\d:\d\d$"))
    expect(page.get_by_label("Request").locator("option")).to_have_count(1 + 8)
    page.get_by_text("Time: all").click()
    page.get_by_role("button", name="The last 5 minutes").click()
    expect(page).to_have_url(re.compile(r"since=20\d\d-"))
    assert len(coloured_columns(page)) == 4

    page.get_by_role("link", name="Audit", exact=True).click()
    expect(page.locator("#verdict")).to_contain_text("Within noise")  # the fault came earlier
    assert coloured_columns(page) == []
    page.get_by_text("Time: from").click()
    page.get_by_label("From").fill("2020-01-01T10:00:01")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#verdict")).to_contain_text("Regression")

    def comparisons():
        (file,) = site.directory.glob("*.db")
        with create_engine(f"sqlite:///{file}").connect() as connection:
            return connection.scalar(text("SELECT count(*) FROM comparisons WHERE since > 0"))

    before = comparisons()
    page.goto(f"compare?project={project.name}&candidate=live&{AUDIT}&since=1h")
    expect(page.locator("#culprits")).to_contain_text(KEPT_WHOLE)
    assert "1h" not in page.url and comparisons() == before + 1


@pytest.mark.slow
def test_a_check_shows_its_conditions_with_or_without_its_reference(page, site, project):
    project("reference")
    project("served", {KEPT_WHOLE: add_error()})
    with Client(site.url, token=site.token, project=project.name) as client:
        report = client.compare("reference", "served")
        report = report.model_validate(report.model_dump() | {"conditions": CONDITIONS})
        address = client.save_report(report, "check")
        page.goto(f"./?project={project.name}")
        expect(page.locator(".reports a")).to_have_attribute("href", f"./{address}")
        page.get_by_role("link", name="Check of served").click()
        assert KEPT_WHOLE in row_names(page)
        client.delete("reference")
    page.reload()
    states = ["✕ failed · 200 of 512 tokens", "✓ met · 64 tokens", "– not reached"]
    expect(page.locator(".conditions strong")).to_have_text(states)
    expect(page.locator("#culprits")).to_contain_text(KEPT_WHOLE)
    expect(page.locator(".heatmap")).to_have_count(0)


@pytest.mark.slow
def test_a_failed_gate_is_named_on_every_page_and_told_once(page, site, project):
    settings = {"options": {"limits": {"*": 9}, "gates": {"max_kl": 1e-6}}}
    site.http.put(f"/api/v1/settings?project={project.name}", json=settings).raise_for_status()
    project("base", baseline=True)
    project("gated", {"head": add_error()})
    for path in ("./", "history", "run"):
        page.goto(f"{path}?project={project.name}&run=gated")
        expect(page.locator(".badge", has_text="--max-kl").first).to_be_visible()
    page.locator(".reports a").click()
    report = site.http.get(f"/api/v1/compare?project={project.name}&candidate=gated").json()
    expect(page.locator(".gate")).to_contain_text("failed--max-kl")
    assert page.locator("main").inner_text().count(report["gates"][0]["explanation"]) == 1


@pytest.mark.slow
def test_an_isolation_ranks_by_harm_and_accepts_a_quantization(page, site, project, monkeypatch):
    import torch

    from layerdiff import isolate
    from tests.support import tiny_models as tiny

    for name, value in (site.env | {"LAYERDIFF_PROJECT": project.name}).items():
        monkeypatch.setenv(name, value)
    baseline, ids = tiny.llama(), tiny.ids(32)
    quantized, faulty = copy.deepcopy(baseline), copy.deepcopy(baseline)
    with torch.no_grad():
        for layer in quantized.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                scale = layer.weight.abs().amax(1, keepdim=True) / 127
                layer.weight.copy_((layer.weight / scale).round() * scale)
    tiny.alter(faulty, "model.layers.1.mlp.down_proj", lambda out: out * 1.3)
    work = torch.inference_mode()(lambda model: model(ids))

    report = isolate(baseline, quantized, work, expect="quantization")
    page.goto(f"./?project={project.name}")
    page.get_by_role("link", name="Isolation of").click()
    expect(page.locator("#culprits")).to_have_text(
        re.compile(r"quantization of \d+ modules is acc")
    )
    worst = sorted(report.layers, key=lambda layer: -(layer.harm or 0))
    expect(card(page, "Harm by module").locator("g.ytick").first).to_have_text(worst[0].module)
    rows = card(page, "Modules").locator("tbody tr")
    expect(rows.locator("td.path code").first).to_have_text(worst[0].module)
    expect(rows.first).to_contain_text("accepted")
    expect(page.locator("main .badge.bad")).to_have_count(0)
    expect(page.get_by_label("Heatmap", exact=True)).to_contain_text("grafted tensors")

    report = isolate(baseline, faulty, work)
    page.goto(f"./?project={project.name}")
    page.locator(".reports li", has_text="Regression").get_by_role("link").click()
    expect(page.locator(".verdict")).to_contain_text("That accounts for it.")
    drawn(page)
    expect(page.locator(".kl-label")).to_have_count(0)
    shown = card(page, "Output").locator("dt", has_text="KL")
    expect(shown).to_have_text(["Mean KL"])
    value = shown.evaluate("term => term.nextSibling.textContent").replace("−", "-")
    assert float(value) == pytest.approx(report.proof.kl_before, rel=0.01)
