// One run alone.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import * as format from "lib/format.js";
import { IDLE, LIVE, poll, WORKING } from "lib/poll.js";
import { activationsTab } from "pages/run/activations.js";
import { checksTab } from "pages/run/checks.js";
import { auditAddress, findingsCard } from "pages/run/findings.js";
import { gradientsTab } from "pages/run/gradients.js";
import { metricsTab } from "pages/run/metrics.js";
import { badge, gateBadges, liveBadge, runBadges, verdictBadge } from "parts/badges.js";
import { frame, setTitle } from "parts/frame.js";
import { errorSlot } from "parts/notices.js";
import { reportList } from "parts/reports.js";
import { windowControl, windowQuery } from "parts/window.js";

// Each makes `{ node, refresh(run) }`. A refresh that gives true has more to do.
/** @type {Map<string, [string, Function]>} */
const TABS = new Map([
  ["activations", ["Activations", activationsTab]],
  ["checks", ["Checks", checksTab]],
  ["metrics", ["Custom metrics", metricsTab]],
  ["gradients", ["Gradients", gradientsTab]],
]);

const main = frame();
const errors = errorSlot();
const [heading, tabs] = [
  el(".slot"),
  el("nav.tabs", { "aria-label": "Views of the run", hidden: true }),
];
const findings = el(".slot");
const [actions, reports, time] = [el(".slot"), el(".slot"), windowControl()];
main.append(
  el("header.page-head", heading, el("span.spacer"), time, actions),
  errors.node,
  findings,
  reports,
  tabs,
);

// A name means its newest run, so the page keeps to the id that it first finds.
let path = encodeURIComponent(address.get("run") || "-");
let tab;
let shown;

poll(async () => {
  // A browser takes the names . and .. for steps of the path, however they are escaped.
  if (/^\.\.?$/.test(path)) path = (await api.get("runs", { name: path })).items[0]?.id ?? "-";
  const run = await api.get(`runs/${path}`);
  path = run.id;
  fill(
    findings,
    run.regresses && findingsCard(run, (await api.get(`runs/${path}/findings`)).items),
  );
  // A run made by a check alone has no activations to open with.
  const current = TABS.has(address.get("tab"))
    ? address.get("tab")
    : run.passes || !run.failed_checks
      ? "activations"
      : "checks";
  setTitle(run.name);
  fill(heading, header(run));
  fill(actions, buttons(run));
  time.hidden = !["activations", "checks"].includes(current); // the other tabs go by step
  fill(
    tabs,
    [...TABS].map(([name, [text]]) => tabLink(run, name, text, current)),
  ).hidden = false;
  if (!tab) {
    tab = TABS.get(current)[1](run.id);
    main.append(tab.node);
    fill(reports, reportList({ run: run.id }));
  }
  if (shown !== run.frames && (await tab.refresh(run))) return WORKING;
  shown = run.frames;
  return run.state === "live" ? LIVE : IDLE;
}, errors.show);

function tabLink(run, name, text, current) {
  return el(
    "a",
    {
      href: address.link("run", { run: run.id, tab: name, ...windowQuery() }),
      "aria-current": name === current && "page",
      "data-key": name,
    },
    text,
    name === "checks" &&
      run.failed_checks > 0 &&
      badge(`${format.count(run.failed_checks)} failed`, "bad"),
  );
}

function header(run) {
  const about = [
    run.model,
    format.commit(run.git),
    format.plural(run.tokens, "token"),
    format.plural(run.passes, "step"),
    format.bytes(run.bytes),
  ];
  return [
    el("h1", el("bdi", run.name)),
    run.state === "live" && liveBadge(),
    run.is_baseline && badge("Baseline", "accent"),
    run.verdict && verdictBadge(run.verdict),
    gateBadges(run),
    run.failed_checks > 0 && badge("Failed checks", "bad"),
    runBadges(run),
    run.tags.map((tag) => badge(format.shorten(tag, 40))),
    el("span.muted", [...about, format.ago(run.started_at)].filter(Boolean).join(" · ")),
  ];
}

function buttons(run) {
  const href = address.link("compare", { candidate: run.id, ...windowQuery() });
  return [
    run.passes > 0 &&
      el("a.button", { href: auditAddress(run, windowQuery()), "data-key": "audit" }, "Audit"),
    (run.verdict || run.pending) &&
      el("a.button", { href, "data-key": "compare" }, "Compare with the baseline"),
  ];
}
