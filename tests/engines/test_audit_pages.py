"""From real vLLM traffic to the audit's pages, by the links that the terminal prints."""

import re

import pytest
from playwright.sync_api import expect

from layerdiff_cli import main
from layerdiff_client import Client
from tests.engines.serving import HERE, VENVS, run_to_end
from tests.support.browser import signed_in_page
from tests.support.heatmaps import card, coloured_columns, drawn
from tests.support.requirements import missing
from tests.support.servers import Server

pytestmark = pytest.mark.engines

ATTENTION, WEIGHT = "model.layers.1.self_attn", "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """It has the three runs of vllm_traffic.py."""
    if not VENVS:
        missing("vLLM", "Run tests/engines/install-vllm VENV, and set VLLM_VENVS=VENV.")
    folder = tmp_path_factory.mktemp("audit-pages")
    with Server(folder / "server") as server:
        command = [VENVS[-1] / "bin/python", HERE / "vllm_traffic.py", tiny_model, 120]
        run_to_end(command, folder / "agent", "healthy", TORCH_COMPILE_DISABLE="1", **server.env)
        yield server


def test_the_pages_show_which_steps_and_requests_went_wrong(
    server, tiny_model, monkeypatch, capsys
):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)

    def audit(*words, code):
        assert main(["audit", *map(str, words)]) == code
        lines = capsys.readouterr().out.splitlines()
        assert len(lines) <= (16 if code else 8)
        return lines[-1].removeprefix("Page: ")

    with Client() as client:
        passes = [item for frame in client.frames("large-batches") for item in frame.passes]
    large = [item for item in passes if len(item.requests) > 10]
    with signed_in_page(server) as page:
        page.goto(audit("healthy", code=0))
        assert coloured_columns(page) == []

        link = audit("large-batches", code=1)
        page.goto(f"{link}&view=steps")
        expect(page.locator("#culprits")).to_contain_text(ATTENTION)
        coloured = coloured_columns(page)
        query = link.partition("?")[2]
        heatmap = server.http.get(f"/api/v1/views/comparison/heatmap?{query}&view=steps").json()
        steps = {int(heatmap["columns"]["headings"][n]["label"]) for n in coloured}
        assert steps and steps <= {item.step for item in large}

        rows = card(page, "Touched requests").locator("tbody tr")
        expect(rows.first).to_contain_text(re.compile(r"\d\d:\d\d:\d\d"))
        request = rows.first.get_by_role("link").inner_text()
        assert any(request in item.requests for item in large)
        rows.first.get_by_role("button", name="Show alone").click()
        expect(page.get_by_label("Request")).to_have_value(request)
        rows.first.get_by_role("link").click()
        expect(page.locator("h1")).to_have_text("large-batches")
        page.get_by_role("button", name="Time", exact=True).click()
        drawn(page)

        saved = audit("always", "--reference", tiny_model, "--sample", "10%", code=1)
        page.goto("./")
        expect(page.locator(".reports a")).to_have_count(3)
        listed = page.locator(".reports a").evaluate_all("links => links.map(a => a.href)")
        assert listed[:2] == [saved, link]
        page.goto(saved)
        expect(page.locator("#culprits")).to_contain_text(WEIGHT)
        card(page, "Audit findings").get_by_role("link", name=WEIGHT).click()
        expect(page.locator("h1")).to_have_text("always against always-reference")
        assert coloured_columns(page)
