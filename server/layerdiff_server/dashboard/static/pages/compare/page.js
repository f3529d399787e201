// The comparison page.
import * as address from "../../lib/address.js";
import * as api from "../../lib/api.js";
import { el, fill } from "../../lib/dom.js";
import { badge, liveBadge } from "../../parts/badges.js";
import { frame, setTitle } from "../../parts/frame.js";
import { empty } from "../../parts/notices.js";
import { createBoard, pairTitle, title } from "./board.js";
import { followComparison, KEPT, pair } from "./follow.js";

const FORMATS = [
  ["markdown", "Markdown, for a bug report", "md"],
  ["csv", "CSV of the modules", "csv"],
  ["junit", "JUnit XML", "xml"],
  ["json", "JSON report", "json"],
];

const main = frame();
setTitle("Comparison");
if (address.get("candidate")) start();
else {
  const runs = el("a.button", { href: address.link("") }, "Go to the runs");
  main.append(empty("No runs are chosen", "Tick two runs in the list, then choose Compare.", runs));
}

function start() {
  const heading = el("header.page-head");
  const live = el("span", { hidden: true }, liveBadge());
  const board = createBoard({
    load: (query) => api.get("views/comparison/heatmap", { ...pair(), ...query }),
    loadCell: (query) => api.get("views/comparison/cell", { ...pair(), ...query }),
    moduleAddress: (module, values) =>
      address.link("module", { ...pair(), module, ...address.pick(...KEPT), ...values }),
  });
  let report = null;
  let shown = null;
  function showHeader() {
    // A name moves on to a newer run, and the links must move with it.
    const state = JSON.stringify([report.baseline, report.candidate, report.noise, location.search]);
    if (state === shown) return;
    shown = state;
    setTitle(title(report));
    fill(heading, header(report, live));
  }
  address.watch(KEPT, () => report && showHeader());
  const status = followComparison({
    onState: (view) => (live.hidden = !view.live),
    onResult(view) {
      report = view.report;
      showHeader();
      if (!board.node.isConnected) main.append(board.node);
      return board.show(view);
    },
  });
  main.append(heading, status);
}

function header(report, live) {
  const { baseline, candidate, noise } = report;
  const view = { ...pair(), ...address.pick(...KEPT) };
  const file = `${candidate.name}-vs-${baseline.name}`.replace(/[^\p{L}\p{N}_-]+/gu, "_");
  const runLink = (run) =>
    run && el("a", { href: address.link("run", { run: run.id }) }, el("bdi", run.name));
  const swapped = { ...view, baseline: candidate.id, candidate: baseline.id };
  const download = (text, href, suffix) =>
    el("a", { href, download: `${file}.${suffix}` }, text);
  return [
    pairTitle(report, runLink),
    ["since", "until"].filter(address.has).map((end) => badge(`${end} ${address.get(end)}`)),
    live,
    el("span.spacer"),
    !report.is_audit &&
      !report.proof &&
      el("a.button", { href: address.link("compare", swapped) }, "Swap"),
    el(
      "details.menu",
      el("summary.button", "Export"),
      el(
        ".menu-items",
        { onclick: ({ currentTarget }) => (currentTarget.parentNode.open = false) },
        download("This page, as one HTML file", api.url("export/comparison.html", view), "html"),
        FORMATS.map(([format, text, suffix]) =>
          download(text, api.url("compare", { ...pair(), format }), suffix),
        ),
      ),
    ),
  ];
}
