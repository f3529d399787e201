"""How fast the comparison page draws 1,000 modules × 10,000 tokens that are already compared.

    python -m benchmarks.dashboard [--repeats N]

Two short runs are compared, and their tile is stored again and again with new values until it
covers the tokens: the page reads only tiles, and real frames for them would take 4 GB. No module
is in a block, so nothing folds. The server and Chromium are real, and the server is started anew
for each repeat, so that its caches are cold.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import BrowserContext

from layerdiff_analysis.comparison import Comparison
from layerdiff_analysis.tile import Tile
from layerdiff_core.format.codec import encode_frame
from layerdiff_core.models.report import CompareOptions
from layerdiff_server.store.comparisons import outcomes, queue
from layerdiff_server.store.runs.frames import StoredRun
from layerdiff_server.store.runs.ingest import store_frame
from layerdiff_server.store.runs.runs import find_run
from layerdiff_server.store.store import Store
from tests.support.browser import LAPTOP, open_browser
from tests.support.servers import Server
from tests.support.synthetic import synthetic_frames

MODULES, TOKENS, TILE_TOKENS = 1_000, 10_000, 125
METRICS = ("snr_db", "cosine", "angle_deg", "norm", "max_abs", "rel_l2")

# Notes the time of the frame that shows each finished heatmap, by the page's own clock.
STOPWATCH = """
window.drawn = new Promise((resolve) => (window.onDrawn = resolve));
new MutationObserver((changes) => {
  if (changes.some(({ target }) => target.getAttribute("aria-busy") === "false")) {
    requestAnimationFrame(() => setTimeout(() => onDrawn(performance.now())));
  }
}).observe(document, { subtree: true, attributeFilter: ["aria-busy"] });
window.told = new Promise((resolve) => {
  const look = () => document.querySelector(".verdict") ?
    setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look);
  look();
});
"""
SWITCH = """async (metric) => {
  const menu = document.querySelector("[aria-label=Metric]");
  const drawn = new Promise((resolve) => (window.onDrawn = resolve));
  const start = performance.now();
  menu.value = metric;
  menu.dispatchEvent(new Event("change"));
  return (await drawn) - start;
}"""


def repeated(tile: Tile) -> Iterator[Tile]:
    random = np.random.default_rng(0)
    for start in range(0, TOKENS, len(tile.columns)):
        columns = tile.columns.copy()
        columns["position"] += start
        errors = tile.metrics["rel_l2"] * random.lognormal(0, 0.3, tile.state.shape)
        yield replace(tile, columns=columns, metrics={**tile.metrics, "rel_l2": errors})


def fill_store(directory: Path) -> None:
    store = Store.open(directory)
    size = {"modules": MODULES, "tokens": TILE_TOKENS, "per_frame": TILE_TOKENS}
    for name, fault in (("base", {}), ("candidate", {"fault": "layers.600", "noise": 1e-7})):
        for frame in synthetic_frames(name, **size, **fault):
            store_frame(store, frame, encode_frame(frame))
    baseline, candidate = (find_run(store, "default", name) for name in ("base", "candidate"))
    comparison = Comparison(StoredRun(store, baseline), StoredRun(store, candidate))
    first, *_ = comparison.advance()
    key, _ = queue.request(store, queue.Pairing(baseline, None, CompareOptions(), candidate))
    lease, tiles = queue.claim(store, key), outcomes.TileSet()
    assert lease
    for tile in repeated(first):
        outcomes.add_tile(store, lease, tiles, tile)
    with store.db.write() as connection:
        outcomes.save_report(store, connection, lease, tiles, comparison.report(), 0)
    store.close()


def visit(context: BrowserContext, server: Server) -> tuple[float, float, dict[str, float]]:
    """Milliseconds to the verdict, to the first heatmap, and for the switch to each metric."""
    with context.new_page() as page:
        page.goto(f"{server.url}/compare?baseline=base&candidate=candidate&token={server.token}")
        first = page.evaluate("drawn")
        page.locator(".heatmaplayer image").first.wait_for(state="attached")
        page.locator(".depth .scatterlayer .trace").first.wait_for(state="attached")
        return (
            page.evaluate("told"),
            first,
            {metric: page.evaluate(SWITCH, metric) for metric in METRICS},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary, open_browser() as browser:
        directory = Path(temporary) / "store"
        fill_store(directory)
        for _ in range(repeats):
            with Server(directory) as server, browser.new_context(viewport=LAPTOP) as context:
                context.add_init_script(STOPWATCH)
                verdict, first, switches = visit(context, server)
                times["verdict, cold server and browser"].append(verdict)
                times["first heatmap, cold server and browser"].append(first)
                times["first heatmap, second visit"].append(visit(context, server)[1])
                for metric, milliseconds in switches.items():
                    times[f"switch to {metric}"].append(milliseconds)
    for name, values in times.items():
        median, worst = statistics.median(values) / 1000, max(values) / 1000
        print(f"{name}: {median:.2f} s, worst of {repeats} {worst:.2f} s")


if __name__ == "__main__":
    main()
