// Heatmaps of a run's own values, and its first NaN.
import { RECORDED_STATES } from "heatmap/cells.js";
import { createToolbar } from "heatmap/toolbar.js";
import { createHeatmap, GRID_PARAMETERS } from "heatmap/view.js";
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import * as format from "lib/format.js";
import { shortcut } from "lib/keys.js";
import { healthCard } from "parts/health.js";
import { empty, progress } from "parts/notices.js";
import { windowQuery } from "parts/window.js";

const METRICS = [
  ["magnitude", "Largest magnitude"],
  ["rms", "RMS"],
  ["nonfinite", "NaN and Inf"],
  ["zeros", "Zeros"],
  ["float16", "float16 headroom"],
  ["float8", "float8 headroom"],
];
const AROUND = 20; // tokens on each side of a jump

export function activationsTab(run) {
  const scope = { run, ...windowQuery() };
  const toolbar = createToolbar({ metrics: METRICS });
  const heatmap = createHeatmap({
    load: (query) => api.get("views/run/heatmap", { ...scope, ...query }),
    loadCell: (query) => api.get("views/run/cell", { ...scope, ...query }),
    stateNames: RECORDED_STATES,
    markName: "First NaN or Inf",
  });
  const [status, first, unmapped, health] = [
    el(".slot", progress("Reading frames")),
    el(".slot"),
    el(".slot"),
    el("aside"),
  ];
  const mapCard = el("section.card", { hidden: true });
  const node = el(".slot", status, first, el(".columns.optional", mapCard, health));

  async function refresh() {
    const view = await api.get("views/run", scope);
    const reading = view.progress < 1;
    fill(
      status,
      reading && progress("Reading frames: the heatmap is not yet whole", view.progress),
    );
    fill(first, view.first_nonfinite && firstNonfinite(view.first_nonfinite, heatmap));
    fill(unmapped, view.unmapped.length > 0 && unmappedList(view.unmapped));
    toolbar.setFacets(view.facets);
    mapCard.hidden = reading && !view.modules;
    if (!view.modules) fill(mapCard, nothingRecorded(), unmapped);
    else if (!heatmap.node.isConnected) fill(mapCard, toolbar.node, heatmap.node, unmapped);
    await heatmap.refresh();
    if (!reading)
      fill(
        health,
        healthCard("Health", (await api.get(`runs/${run}/health`, windowQuery())).items),
      );
    return reading;
  }
  return { node, refresh };
}

function firstNonfinite({ module, token, place }, heatmap) {
  function jump() {
    address.set({
      ...Object.fromEntries(GRID_PARAMETERS.map((name) => [name, null])),
      x: `${Math.max(place - AROUND, 0)}-${place + AROUND}`,
    });
    heatmap.pointAtMark();
  }
  shortcut("n", "Jump to the first NaN or Inf", jump);
  return el(
    "p.notice.bad",
    "The first NaN or Inf is made by ",
    el("code", format.moduleName(module)),
    ` at position ${token.position}, step ${token.step}${token.rank ? `, rank ${token.rank}` : ""}.`,
    el("button.small", { onclick: jump, "data-key": "jump" }, "Jump to it"),
  );
}

function unmappedList(modules) {
  return el(
    "details",
    el(
      "summary",
      `Not drawn: ${format.plural(modules.length, "module")} whose rows belong to no token`,
    ),
    el(
      "ul.scroll",
      modules.map((module) => el("li", el("code", format.moduleName(module)))),
    ),
  );
}

function nothingRecorded() {
  if (address.has("since") || address.has("until")) return empty("No pass ran in this time");
  return empty(
    "No activations were recorded",
    "Set `LAYERDIFF_ENABLE=1`, and check that `LAYERDIFF_INCLUDE`, `LAYERDIFF_EXCLUDE` and `LAYERDIFF_STEPS` leave something to record.",
  );
}
