// The body of the comparison page, which the exported file shares.
import { COMPARED_STATES } from "../../heatmap/cells.js";
import { createToolbar } from "../../heatmap/toolbar.js";
import { createHeatmap, GRID_PARAMETERS } from "../../heatmap/view.js";
import * as address from "../../lib/address.js";
import { breakable, el, fill } from "../../lib/dom.js";
import { commit, moduleName } from "../../lib/format.js";
import { card } from "../../parts/cards.js";
import { healthCard } from "../../parts/health.js";
import { empty } from "../../parts/notices.js";
import { coverageCard, differencesCard, outputCard, variationsCard } from "./context.js";
import { depthKey, drawDepth, hasDepthCurve } from "./depth.js";
import { drawHarm, harmCard } from "./harm.js";
import { LAYER_PARAMETERS, layersCard } from "./layers.js";
import { verdictCard } from "./verdict.js";

const METRICS = [
  ["rel_l2", "Relative L2"],
  ["snr_db", "SNR"],
  ["cosine", "1 − cosine"],
  ["angle_deg", "Angle"],
  ["norm", "Norm error"],
  ["max_abs", "Max abs error"],
];

/** With no `moduleAddress(module, values)`, module names are plain text. */
export function createBoard({ load, loadCell, moduleAddress }) {
  const open = moduleAddress && ((...args) => location.assign(moduleAddress(...args)));
  const toolbar = createToolbar({ metrics: METRICS, addedMetrics: METRICS.slice(0, 2) });
  const heatmap = createHeatmap({
    load,
    loadCell,
    onOpen: open && ((cell) => open(cell.module, { at: cell.token.index })),
    stateNames: COMPARED_STATES,
    markName: "Culprit",
  });
  const mapCard = el("section.card", { "aria-label": "Heatmap" });
  const [depth, key] = [el(".chart.depth"), el(".keys")];
  const depthCard = card(["Error against depth", el("span.aside", "relative L2")], key, depth);
  const [verdict, cards, layers] = [el(".slot"), el(".slot"), el(".slot")];
  const [harm, harmChart] = [el(".slot"), el(".chart")];
  const columns = el(".columns", el(".pile", harm, mapCard, layers), el("aside", depthCard, cards));
  const node = el(".slot", verdict, columns);
  let report;

  function moduleLink(module) {
    const name = el("code", breakable(moduleName(module)));
    return moduleAddress ? el("a", { href: moduleAddress(module) }, name) : name;
  }

  const showLayers = () => report && fill(layers, layersCard(report, moduleLink));
  const showVerdict = () => report && fill(verdict, verdictCard(report, moduleLink));
  address.watch([...LAYER_PARAMETERS, ...GRID_PARAMETERS], showLayers);
  address.watch(GRID_PARAMETERS, showVerdict); // its links keep what the reader chose

  /** Call it once the node is on the page. */
  async function show(view) {
    report = view.report;
    showVerdict();
    fill(harm, harmCard(report, harmChart));
    const around = report.is_audit
      ? [variationsCard(report), coverageCard(report)]
      : [differencesCard(report), coverageCard(report), outputCard(report)];
    const health = healthCard("Health of the candidate", report.health);
    const urgent = report.health.some(({ severity }) => severity === "error");
    fill(cards, urgent ? [health, around] : [around, health]);
    showLayers();
    fill(key, depthKey(report));
    depthCard.hidden = !hasDepthCurve(report);
    if (view.facets) toolbar.setFacets(view.facets);
    if (!report.layers.length) fill(mapCard, nothingCompared());
    else if (!heatmap.node.isConnected) fill(mapCard, toolbar.node, heatmap.node);
    await heatmap.refresh();
    await drawHarm(harmChart, report, open);
    if (!depthCard.hidden) await drawDepth(depth, report, open);
  }
  return { node, show };
}

function nothingCompared() {
  return empty(
    "Nothing was compared",
    "Rows are matched by the tokens that produced them, so both runs need the same model and a prompt in common.",
    "`layerdiff replay RUN` records a baseline on a run's exact tokens.",
  );
}

export const title = ({ baseline, candidate, is_audit }) =>
  is_audit ? `Audit of ${candidate.name}` : `${candidate.name} against ${baseline.name}`;

/** `name(run)` gives the node that stands for a run. */
export function pairTitle({ baseline, candidate, noise, is_audit }, name) {
  const commits = (is_audit ? [candidate] : [candidate, baseline]).map((run) => commit(run.git));
  return [
    is_audit
      ? el("h1", el("span.muted", "Audit of "), name(candidate))
      : el("h1", name(candidate), el("span.muted", " against "), name(baseline)),
    commits.every(Boolean) && el("span.muted", commits.join(" against ")),
    noise && el("span.muted", "noise from ", name(noise)),
  ];
}
