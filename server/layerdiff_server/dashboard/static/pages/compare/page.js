// The comparison page.
import { TOKEN_FILTERS } from "../../heatmap/view.js";
import * as address from "../../lib/address.js";
import * as api from "../../lib/api.js";
import { el, fill } from "../../lib/dom.js";
import { liveBadge } from "../../parts/badges.js";
import { frame, setTitle } from "../../parts/frame.js";
import { empty } from "../../parts/notices.js";
import { createBoard, pairTitle } from "./board.js";
import { followComparison, pair } from "./follow.js";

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
      address.link("module", { ...pair(), module, ...address.pick(...TOKEN_FILTERS), ...values }),
  });
  const status = followComparison({
    onState: (view) => (live.hidden = !view.live),
    onResult(view) {
      if (!board.node.isConnected) {
        setTitle(`${view.report.candidate.name} against ${view.report.baseline.name}`);
        fill(heading, header(view.report, live));
        main.append(board.node);
      }
      return board.show(view);
    },
  });
  main.append(heading, status);
}

function header({ baseline, candidate, noise }, live) {
  const runLink = (run) =>
    run && el("a", { href: address.link("run", { run: run.id }) }, el("bdi", run.name));
  const swapped = { ...pair(), baseline: candidate.id, candidate: baseline.id };
  const download = (text, href, suffix) =>
    el("a", { href, download: `comparison.${suffix}` }, text);
  return [
    pairTitle(runLink(candidate), runLink(baseline), runLink(noise)),
    live,
    el("span.spacer"),
    el("a.button", { href: address.link("compare", swapped) }, "Swap"),
    el(
      "details.menu",
      el("summary.button", "Export"),
      el(
        ".menu-items",
        { onclick: ({ currentTarget }) => (currentTarget.parentNode.open = false) },
        download("This page, as one HTML file", api.url("export/comparison.html", pair()), "html"),
        FORMATS.map(([format, text, suffix]) =>
          download(text, api.url("compare", { ...pair(), format }), suffix),
        ),
      ),
    ),
  ];
}
