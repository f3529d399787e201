"""An exported page filters, folds and zooms by itself. It must draw what the server would."""

import base64
import itertools
import json
import random

import numpy as np
import pytest
from playwright.sync_api import expect

from layerdiff_analysis.tile import CellState
from layerdiff_server.dashboard.grid.selection import select_modules
from layerdiff_server.dashboard.grid.sheet import Sheet
from tests.settings.test_rules import MODULES, SPELLINGS
from tests.support.browser import watch
from tests.support.heatmaps import row_names, trace

PAIR = {"baseline": "base", "candidate": "broken"}
PIECES = [*"*?[]{}!&,;:=-. ", "layers", "class", "mlp", "3", "14", "0-9", "..", "linear", "*."]

_FILTER = """([texts, modules]) => {
  const { moduleFilter } = $modules["pages/compare/rules.js"];
  return texts.map(moduleFilter).map((chooses) =>
    modules.flatMap((module, place) => chooses(...module) ? place : []));
}"""
_REGROUP = """(queries) => {
  const { regroup } = $modules["pages/compare/regroup.js"];
  const { report, heatmaps } = JSON.parse(document.getElementById("saved").textContent);
  const classes = new Map(report.layers.map((layer) => [layer.module, layer.cls]));
  return JSON.stringify(queries.map((query) => {
    const drawn = regroup(heatmaps[`${query.view}/total/${query.metric}`], classes, query);
    return { ...drawn, states: [...drawn.states], values: [...drawn.values], levels: null };
  }));
}"""


@pytest.fixture
def exported(context, site, tmp_path):
    with context.new_page() as page:
        path = tmp_path / "saved.html"
        faults = watch(page, path.as_uri())

        def open_with(**query):
            response = site.http.get("/api/v1/export/comparison.html", params=PAIR | query)
            path.write_bytes(response.raise_for_status().content)
            page.goto(path.as_uri())
            return page

        yield open_with
        assert faults == []


def outline(heatmap, states, values):
    axes = [
        [axis["title"], axis["edges"], axis["count"]]
        + [(h["label"], h["last"], h.get("block"), h["size"]) for h in axis["headings"]]
        for axis in (heatmap["rows"], heatmap["columns"])
    ]
    measured = np.array(values, np.float32)[np.array(states) == CellState.DIFFERS]
    return axes, heatmap["marks"], heatmap["kl"], list(states), measured.tolist()


def test_it_chooses_and_groups_modules_as_the_server_does(exported, site):
    page, rng = exported(), random.Random(0)
    texts = [text for spellings, _ in SPELLINGS for text in spellings]
    texts += ["".join(rng.choices(PIECES, k=rng.randint(1, 6))) for _ in range(3000)]
    sheet = Sheet([])
    sheet.modules = list(MODULES)
    theirs = {text: select_modules(sheet, text, MODULES).tolist() for text in texts}
    assert len(set(map(tuple, theirs.values()))) > 20
    ours = page.evaluate(_FILTER, [texts, list(map(list, MODULES.items()))])
    assert dict(zip(texts, ours, strict=True)) == theirs

    choices = {
        "view": ["tokens", "steps", "types"],
        "metric": ["rel_l2", "snr_db"],
        "modules": ["", "*.mlp", "layers:0,5", "!layers:1", "layers:4-6&Attention, head"],
        "fold": ["auto", "all", "none"],
        "flip": [[], ["blocks.5", "blocks.0"]],
        "x": ["", "1-3", "900-999"],
        "y": ["", "2-9"],
        "height": [300, 4],
        "width": [300],
    }
    every = itertools.product(*choices.values())
    queries = [dict(zip(choices, each, strict=True)) for each in rng.sample(list(every), 80)]
    for query, drawn in zip(queries, json.loads(page.evaluate(_REGROUP, queries)), strict=True):
        served = site.http.get("/api/v1/views/comparison/heatmap", params=PAIR | query).json()
        states = np.frombuffer(base64.b64decode(served["states"]), np.uint8)
        values = np.frombuffer(base64.b64decode(served["values"]), np.float32)
        expected = outline(served, states, values)
        assert outline(drawn, drawn["states"], drawn["values"]) == expected, query


@pytest.mark.slow
def test_it_opens_with_the_zoom_and_the_unfolded_blocks(exported):
    page = exported(x="5-10", flip="blocks.2")
    assert "blocks.2.norm" in row_names(page) and len(trace(page)[0]) == 5
    expect(page.locator(".stage g.xtick").first).to_have_text("5")  # with no token's text
    page.get_by_role("button", name="Reset zoom").click()
    expect(page.get_by_role("button", name="Reset zoom")).to_have_count(0)
    assert len(trace(page)[0]) == 26
