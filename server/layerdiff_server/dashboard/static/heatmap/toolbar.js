// The controls above a heatmap.

import { GRID_PARAMETERS } from "heatmap/view.js";
import * as address from "lib/address.js";
import { el, fill } from "lib/dom.js";
import { shorten } from "lib/format.js";
import { shortcut } from "lib/keys.js";
import { cycle, multiple, search, segmented, select } from "parts/controls.js";

const VIEWS = [
  ["tokens", "Tokens", "Layer × token"],
  ["steps", "Steps", "Layer × forward pass"],
  ["types", "Types", "Block × module type"],
  ["time", "Time", "Layer × clock time"],
];
const ERRORS = [
  ["total", "Total", "All the error in a module's output"],
  ["added", "Added here", "Only the error that the module's own code made"],
];
const WHOLE = { x: null, y: null };
const RULES_HELP = "Part of a path, or rules such as *.mlp, layers:3-7 or class:Linear";

/** `metrics` are [name, label] pairs. `addedMetrics` are the ones that can show added error. */
export function createToolbar({ metrics, addedMetrics = null, views = true }) {
  const choices = el(".group");
  const filters = el(".group");
  const folding = el(".group");
  const box = search("modules", "Filter modules", { also: { y: null }, title: RULES_HELP });
  const node = el(".toolbar", choices, box, filters, el("span.spacer"), folding);
  const offered = () => (addedMetrics && address.get("error") === "added" ? addedMetrics : metrics);
  let facets = null;
  const offeredViews = () => VIEWS.filter(([name]) => name !== "time" || facets?.has_times);

  // Only some metrics have an added part, so the switch falls back on the first.
  const keepable = () =>
    addedMetrics.some(([name]) => name === address.get("metric")) ? {} : { metric: null };
  const fold = (value) => address.set({ fold: value, flip: null, y: null });

  function render() {
    fill(
      choices,
      select("metric", "Metric", offered()),
      addedMetrics && segmented("error", "Error", ERRORS, keepable()),
      views && segmented("view", "View", offeredViews(), WHOLE),
    );
    fill(filters, facets && tokenFilters(facets, { x: null }));
    fill(
      folding,
      address.get("view") !== "types" &&
        el(
          ".segmented",
          el("button", { "data-key": "fold", onclick: () => fold("all") }, "Fold"),
          el("button", { "data-key": "unfold", onclick: () => fold("none") }, "Unfold"),
        ),
    );
  }

  shortcut("m", "Next metric", () => cycle("metric", offered()));
  if (addedMetrics) shortcut("a", "Total or added error", () => cycle("error", ERRORS, keepable()));
  if (views) shortcut("v", "Next view", () => cycle("view", offeredViews(), WHOLE));
  shortcut("f", "Fold or unfold all blocks", () =>
    fold(address.get("fold") === "none" ? "all" : "none"),
  );
  address.watch(GRID_PARAMETERS, render);
  render();
  return {
    node,
    setFacets(value) {
      if (JSON.stringify(value) === JSON.stringify(facets)) return; // keeps an open menu open
      facets = value;
      render();
    },
  };
}

/** A menu for each filter that has something to choose from. */
export function tokenFilters({ requests, phases, ranks, contexts }, also) {
  const menu = (name, label, values, text) =>
    (values.length > 1 || address.has(name)) &&
    select(name, label, [["", `All ${name}s`], ...values.map((v) => [String(v), text(v)])], also);
  return [
    menu("request", "Request", requests.filter(Boolean), (request) => shorten(request, 48)),
    menu("phase", "Phase", phases, String),
    menu("rank", "Rank", ranks, (rank) => `rank ${rank}`),
    multiple(
      "context",
      "Context",
      contexts.map((pair) => [pair, shorten(pair, 48)]),
      also,
    ),
  ];
}
