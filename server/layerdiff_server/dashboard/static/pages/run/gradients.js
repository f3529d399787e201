// The gradient monitor's results, by parameter and step, and across runs.
import { COMPARED_STATES } from "heatmap/cells.js";
import { createToolbar } from "heatmap/toolbar.js";
import { createHeatmap } from "heatmap/view.js";
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import { besideMenu, drawCurves } from "pages/run/curves.js";
import { card } from "parts/cards.js";
import { select } from "parts/controls.js";
import { empty, errorSlot } from "parts/notices.js";

const METRICS = [
  ["norm", "Gradient norm"],
  ["magnitude", "Largest magnitude"],
  ["signs", "Opposite signs"],
  ["norm_error", "Norm error"],
];

export function gradientsTab(run) {
  const view = (path, query) =>
    api.get(`views/gradients${path}`, { run, ...address.pick("beside"), ...query });
  const errors = errorSlot();
  const heatmap = createHeatmap({
    load: (query) => view("/heatmap", query),
    loadCell: (query) => view("/cell", query),
    onOpen: (cell) => address.set({ parameter: cell.module }),
    stateNames: COMPARED_STATES,
  });
  const toolbar = createToolbar({ metrics: METRICS, views: false });
  const [runs, menu, norms, signs, content] = [
    el(".toolbar"),
    el(".toolbar"),
    el(".chart"),
    el(".chart"),
    el(".slot"),
  ];
  const signsCard = card(["Share of opposite signs", el("span.aside", "sampled")], signs);
  const columns = el(
    ".columns.even",
    el("section.card", toolbar.node, heatmap.node),
    el("aside", card("Gradient norm", menu, norms), signsCard),
  );
  const load = api.latestOnly(() => view("", address.pick("parameter")));
  let beside;

  async function showCurves() {
    const curves = await load();
    if (!curves) return;
    if (!curves.parameters.length) return void fill(content, el("section.card", noGradients()));
    if (!columns.isConnected) fill(content, runs, columns);
    const compared = address.has("beside");
    fill(
      runs,
      beside(),
      el(
        "span.muted",
        compared
          ? "The heatmap's differences are from the first of these."
          : "Choose a run to see opposite signs and norm errors.",
      ),
    );
    const automatic = address.has("parameter") ? "Choose for me" : curves.parameter;
    fill(
      menu,
      select("parameter", "Parameter", [
        ["", automatic],
        ...curves.parameters.map((name) => [name, name]),
      ]),
    );
    menu.firstChild.classList.add("wide");
    signsCard.hidden = !compared;
    await drawCurves(norms, curves.norms, { x: { title: "step" }, y: { rangemode: "tozero" } });
    if (compared)
      await drawCurves(signs, curves.signs, {
        x: { title: "step" },
        y: { rangemode: "tozero", tickformat: ".1~%" },
        sign: "≈ ",
      });
  }

  async function refresh() {
    beside ??= await besideMenu(run);
    await showCurves();
    await heatmap.refresh();
  }
  const report = (work) => work.then(() => errors.show(null), errors.show);
  address.watch(["parameter"], () => report(showCurves()));
  address.watch(["beside"], () => beside && report(refresh()));
  return { node: el(".slot", errors.node, content), refresh };
}

function noGradients() {
  return empty(
    "No gradients",
    'Call `PrecisionDebugger(task="grad_probe").monitor(model)` in a training script, and each parameter\'s gradient is plotted here by step.',
  );
}
