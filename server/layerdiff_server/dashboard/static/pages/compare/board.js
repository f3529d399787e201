// The body of the comparison page, which the exported file shares.
import { AUDITED_STATES, COMPARED_STATES } from "heatmap/cells.js";
import { createToolbar } from "heatmap/toolbar.js";
import { createHeatmap, GRID_PARAMETERS } from "heatmap/view.js";
import * as address from "lib/address.js";
import { breakable, el, fill, painted } from "lib/dom.js";
import { commit, moduleName } from "lib/format.js";
import {
  coverageCard,
  differencesCard,
  outputCard,
  variationsCard,
} from "pages/compare/context.js";
import { depthKey, drawDepth, hasDepthCurve } from "pages/compare/depth.js";
import { drawHarm, harmCard } from "pages/compare/harm.js";
import { LAYER_PARAMETERS, layersCard } from "pages/compare/layers.js";
import { conditionsCard, requestsCard } from "pages/compare/traffic.js";
import { verdictCard } from "pages/compare/verdict.js";
import { card } from "parts/cards.js";
import { healthCard } from "parts/health.js";
import { empty } from "parts/notices.js";

const METRICS = [
  ["rel_l2", "Relative L2"],
  ["snr_db", "SNR"],
  ["cosine", "1 − cosine"],
  ["angle_deg", "Angle"],
  ["norm", "Norm error"],
  ["max_abs", "Max abs error"],
];

const GRAFTED =
  "This heatmap is of grafted tensors: each module was given the baseline's inputs, so it inherits no error. A parent that returns a child's output shares its colour.";

const COPIES =
  "The heatmap and the table compare the run's own copies. A fault that every copy shares is grey here, and shows against the reference.";

/** With no `moduleAddress(module, values)`, module names are plain text. */
export function createBoard({ is_audit }, { load, loadCell = null, moduleAddress = null }) {
  const open = moduleAddress && ((...args) => location.assign(moduleAddress(...args)));
  const toolbar = createToolbar({ metrics: METRICS, addedMetrics: METRICS.slice(0, 2) });
  const heatmap = createHeatmap({
    load,
    loadCell,
    onOpen: open && ((cell) => open(cell.module, { at: cell.token.index })),
    stateNames: is_audit ? AUDITED_STATES : COMPARED_STATES,
    markName: "Culprit",
  });
  const mapCard = el("section.card", { "aria-label": "Heatmap" });
  const [depth, key] = [el(".chart.depth"), el(".keys")];
  const depthCard = card(["Error against depth", el("span.aside", "relative L2")], key, depth);
  const [verdict, cards, layers] = [el(".slot"), el(".slot"), el(".slot")];
  const [harm, harmChart] = [el(".slot"), el(".chart")];
  const [conditions, requests, about] = [el(".slot"), el(".slot"), el(".slot")];
  const findings = el(".slot");
  const columns = el(
    ".columns",
    el(".pile", findings, conditions, harm, mapCard, requests, layers),
    el("aside", depthCard, cards),
  );
  const node = el(".slot", verdict, columns);
  let report;
  let drawn = { modules: new Set(), requests: [] }; // what the heatmap has

  function moduleLink(module) {
    const name = el("code", breakable(moduleName(module)));
    return moduleAddress && drawn.modules.has(module)
      ? el("a", { href: moduleAddress(module) }, name)
      : name;
  }

  const showLayers = () => report && fill(layers, layersCard(report, moduleLink));
  const showVerdict = () => report && fill(verdict, verdictCard(report, moduleLink));
  const showRequests = () =>
    report && fill(requests, requestsCard(report, drawn.requests, !!loadCell));
  address.watch(["request", "requests"], showRequests);
  address.watch([...LAYER_PARAMETERS, ...GRID_PARAMETERS], showLayers);
  address.watch(GRID_PARAMETERS, showVerdict); // its links keep what the reader chose

  /** Call it once the node is on the page. */
  async function show(view) {
    report = view.report;
    const modules = view.has_heatmap ? report.layers.map((layer) => layer.module) : [];
    drawn = { modules: new Set(modules), requests: view.facets.requests };
    showVerdict();
    showRequests();
    fill(conditions, conditionsCard(report));
    fill(
      about,
      report.proof && el("p.muted", GRAFTED),
      hasReference(report) && el("p.muted", COPIES),
    );
    fill(harm, harmCard(report, harmChart));
    const around = report.is_audit
      ? [variationsCard(report), coverageCard(report)]
      : [differencesCard(report), coverageCard(report), outputCard(report)];
    const health = healthCard("Health of the candidate", report.health);
    const urgent = report.health.some(({ severity }) => severity === "error");
    fill(cards, urgent ? [health, around] : [around, health]);
    showLayers();
    fill(key, depthKey(report));
    // Grafting stops error from building up, and the noise band leaves out a quantization.
    depthCard.hidden = report.proof != null || !hasDepthCurve(report);
    toolbar.setFacets(view.facets);
    mapCard.hidden = !view.has_heatmap && (report.layers.length > 0 || report.culprits.length > 0);
    if (!view.has_heatmap) fill(mapCard, nothingCompared(report));
    else if (!heatmap.node.isConnected) fill(mapCard, about, toolbar.node, heatmap.node);
    await heatmap.refresh();
    await painted(); // the other charts must not hold up the heatmap
    await drawHarm(harmChart, report, open);
    if (!depthCard.hidden) await drawDepth(depth, report, open);
  }
  return { node, findings, show };
}

export const hasReference = ({ reasons }) =>
  reasons.some(({ facts }) => facts.source === "reference");

function nothingCompared({ is_audit }) {
  if (is_audit) return empty("No copies were compared", "No prefix came twice in this time.");
  return empty(
    "Nothing was compared",
    "Rows are matched by the tokens that produced them, so both runs need the same model and a prompt in common.",
    "`layerdiff replay RUN` records a baseline on a run's exact tokens.",
  );
}

/** The words before the candidate's name, and the run that it is held against, if that is told. */
function subject({ baseline, is_audit, conditions, proof }) {
  if (conditions.length) return { lead: "Check of ", against: null };
  if (is_audit) return { lead: "Audit of ", against: null };
  return { lead: proof ? "Isolation of " : "", against: baseline };
}

export function title(report) {
  const { lead, against } = subject(report);
  return lead + report.candidate.name + (against ? ` against ${against.name}` : "");
}

/** `name(run)` gives the node that stands for a run. */
export function pairTitle(report, name) {
  const { candidate, noise } = report;
  const { lead, against } = subject(report);
  const commits = [candidate, against].filter(Boolean).map((run) => commit(run.git));
  const muted = (text) => el("span.muted", text);
  return [
    el("h1", muted(lead), name(candidate), against && [muted(" against "), name(against)]),
    commits.every(Boolean) && muted([...new Set(commits)].join(" against ")),
    noise && el("span.muted", "noise from ", name(noise)),
  ];
}
