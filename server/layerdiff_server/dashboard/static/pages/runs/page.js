// The list of a project's runs.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import { plural } from "lib/format.js";
import { shortcut } from "lib/keys.js";
import { LIVE, poll } from "lib/poll.js";
import { runsTable } from "pages/runs/list.js";
import { welcome } from "pages/runs/welcome.js";
import { VERDICTS } from "parts/badges.js";
import { multiple, search, select } from "parts/controls.js";
import { frame, setTitle } from "parts/frame.js";
import { empty, errorSlot } from "parts/notices.js";
import { reportList } from "parts/reports.js";
import { currentOffset, pager } from "parts/table.js";

const FILTERS = ["search", "tag", "verdict"];
const PAGE = 50;
const FIRST_PAGE = { offset: null };

const chosen = new Map(); // id to run, for the two that are ticked
const errors = errorSlot();
const [summary, menus, comparing, content] = [
  el("span.muted"),
  el(".group"),
  el(".group"),
  el(".slot"),
];
const box = search("search", "Search names, tags and models", { also: FIRST_PAGE });
const toolbar = el(".toolbar", box, menus, el("span.spacer"), comparing);
let state = null;

setTitle("Runs");
frame("").append(
  el("header.page-head", el("h1", "Runs"), summary),
  errors.node,
  reportList({ standing: false }), // each run's row has its verdict against the baseline
  el("section.card", toolbar, content),
);

const load = api.latestOnly(() =>
  Promise.all([
    api.get("runs", { ...address.pick(...FILTERS), limit: PAGE, offset: currentOffset() }),
    api.get("baseline"),
    api.get("regressions", { limit: 200 }),
    api.get("tags", { limit: 1000 }),
  ]),
);

const refresh = poll(async () => {
  const loaded = await load();
  if (!loaded) return LIVE;
  const [page, { run: baseline }, regressions, { items: tags }] = loaded;
  await forgetDeleted(page);
  const culprits = Object.fromEntries(
    regressions.items.map((item) => [item.run_id, item.culprits]),
  );
  // The minute is part of the state, since the list tells ages.
  const next = {
    page,
    baseline,
    culprits,
    tags,
    ticked: [...chosen.keys()],
    query: location.search,
    minute: new Date().getMinutes(),
  };
  if (JSON.stringify(next) !== JSON.stringify(state)) {
    state = next;
    render();
  }
  return LIVE;
}, errors.show);
address.watch([...FILTERS, "offset"], refresh);

function render() {
  const { page, baseline, tags } = state;
  const unused = !page.total && !FILTERS.some(address.has);
  const verdicts = Object.entries(VERDICTS).map(([name, { label }]) => [name, label]);
  toolbar.hidden = unused;
  fill(
    summary,
    !unused && [
      `${plural(page.total, "run")} · `,
      baseline
        ? ["judged against ", el("bdi", baseline.name)]
        : "set a baseline, and every other run gets a verdict",
    ],
  );
  fill(
    menus,
    select("verdict", "Verdict", [["", "All verdicts"], ...verdicts], FIRST_PAGE),
    multiple(
      "tag",
      "Tag",
      tags.map((tag) => [tag, tag]),
      FIRST_PAGE,
    ),
  );
  fill(comparing, compareButton());
  if (unused) fill(content, welcome());
  else if (!page.items.length)
    fill(content, empty("No run matches", "Clear the search or the filters."), pager(page));
  else fill(content, runsTable({ ...state, chosen, onChoose, onChange }), pager(page));
}

/** A ticked run may be on another page, or someone else may have deleted it. */
async function forgetDeleted(page) {
  for (const id of [...chosen.keys()].filter((id) => !page.items.some((run) => run.id === id))) {
    if (!(await api.get("runs", { search: id, limit: 1 })).total) chosen.delete(id);
  }
}

function onChoose(run) {
  if (!chosen.delete(run.id)) chosen.set(run.id, run);
  if (chosen.size > 2) chosen.delete(chosen.keys().next().value);
  render();
}

function onChange({ deleted = null } = {}) {
  chosen.delete(deleted);
  refresh();
}

/** The project's baseline, or else the older run, is the baseline of the pair. */
function compareAddress() {
  if (chosen.size !== 2) return null;
  const [baseline, candidate] = [...chosen.values()].sort(
    (a, b) => b.is_baseline - a.is_baseline || Date.parse(a.started_at) - Date.parse(b.started_at),
  );
  return address.link("compare", { baseline: baseline.id, candidate: candidate.id });
}

function compareButton() {
  const href = compareAddress();
  return href
    ? el("a.button.primary", { href }, "Compare")
    : el("span.muted.nowrap", "Tick two runs to ", el("button", { disabled: true }, "Compare"));
}

shortcut(
  "c",
  "Compare the two ticked runs",
  () => compareAddress() && location.assign(compareAddress()),
);
