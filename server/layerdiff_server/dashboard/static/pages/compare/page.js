// The comparison page.
import { GRID_PARAMETERS } from "heatmap/view.js";
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import { createBoard, hasReference, pairTitle, title } from "pages/compare/board.js";
import { CARRIED, followComparison, KEPT, pair } from "pages/compare/follow.js";
import { findingsCard } from "pages/run/findings.js";
import { liveBadge } from "parts/badges.js";
import { frame, setTitle } from "parts/frame.js";
import { empty } from "parts/notices.js";
import { windowControl } from "parts/window.js";

const FORMATS = [
  ["markdown", "Markdown, for a bug report", "md"],
  ["csv", "CSV of the modules", "csv"],
  ["junit", "JUnit XML", "xml"],
  ["json", "JSON report", "json"],
];

const main = frame();
setTitle("Comparison");
if (address.get("candidate") || address.get("report")) start();
else {
  const runs = el("a.button", { href: address.link("") }, "Go to the runs");
  main.append(empty("No runs are chosen", "Tick two runs in the list, then choose Compare.", runs));
}

function start() {
  const [heading, actions] = [el(".slot"), el(".slot")];
  const live = el("span", { hidden: true }, liveBadge());
  const zoom = () => Object.entries(CARRIED).map(([own, carried]) => [carried, address.all(own)]);
  let board = null;
  let report = null;
  let shown = null;
  const newBoard = () =>
    createBoard(report, {
      load: (query) => api.get("views/comparison/heatmap", { ...pair(), ...query }),
      loadCell: (query) => api.get("views/comparison/cell", { ...pair(), ...query }),
      moduleAddress: (module, values) =>
        address.link("module", {
          ...pair(),
          module,
          ...address.pick(...KEPT),
          ...Object.fromEntries(zoom()),
          ...values,
        }),
    });
  /** Their links lead to the heatmaps against the reference. */
  async function showFindings(run) {
    const { items } = await api.get(`runs/${run.id}/findings`);
    fill(
      board.findings,
      findingsCard(
        run,
        items.filter(({ reference }) => reference),
      ),
    );
  }
  function showHeader() {
    // A name moves on to a newer run, and the links must move with it.
    const state = JSON.stringify([
      report.baseline,
      report.candidate,
      report.noise,
      location.search,
    ]);
    if (state === shown) return;
    shown = state;
    setTitle(title(report));
    fill(heading, pairTitle(report, runLink), live);
    fill(actions, buttons(report));
  }
  address.watch(GRID_PARAMETERS, () => report && showHeader());
  const status = followComparison({
    onState: (view) => (live.hidden = !view.live),
    onResult(view) {
      report = view.report;
      showHeader();
      board ??= newBoard();
      if (!board.node.isConnected) main.append(board.node);
      if (time) time.hidden = report.proof != null; // an isolation's proof is of all its passes
      if (hasReference(report)) showFindings(report.candidate);
      return board.show(view);
    },
  });
  // A saved report has the window that it was made with.
  const time = !address.has("report") && windowControl();
  main.append(el("header.page-head", heading, el("span.spacer"), time, actions), status);
}

function runLink(run) {
  return el("a", { href: address.link("run", { run: run.id }) }, el("bdi", run.name));
}

function buttons(report) {
  const { baseline, candidate } = report;
  const view = { ...pair(), ...address.pick(...GRID_PARAMETERS) };
  const file = `${candidate.name}-vs-${baseline.name}`.replace(/[^\p{L}\p{N}_-]+/gu, "_");
  const source = address.has("report")
    ? `reports/${encodeURIComponent(address.get("report"))}`
    : "compare";
  const swapped = { ...view, baseline: candidate.id, candidate: baseline.id };
  const download = (text, href, suffix) => el("a", { href, download: `${file}.${suffix}` }, text);
  return [
    !report.is_audit &&
      !report.proof &&
      !address.has("report") &&
      el("a.button", { href: address.link("compare", swapped) }, "Swap"),
    el(
      "details.menu",
      el("summary.button", "Export"),
      el(
        ".menu-items",
        { onclick: ({ currentTarget }) => (currentTarget.parentNode.open = false) },
        download("This page, as one HTML file", api.url("export/comparison.html", view), "html"),
        "prompts" in document.body.dataset &&
          download(
            "The same, with prompts and command lines",
            api.url("export/comparison.html", { ...view, with_prompts: true }),
            "html",
          ),
        FORMATS.map(([format, text, suffix]) =>
          download(text, api.url(source, { ...pair(), format }), suffix),
        ),
      ),
    ),
  ];
}
