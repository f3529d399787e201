// The table of runs.
import * as address from "lib/address.js";
import { breakable, el } from "lib/dom.js";
import * as format from "lib/format.js";
import { deleteRun, editTags, setBaseline } from "pages/runs/actions.js";
import { badge, gateBadges, liveBadge, runBadges, verdictBadge } from "parts/badges.js";
import { table } from "parts/table.js";

export function runsTable({ page, baseline, culprits, chosen, onChoose, onChange }) {
  const tick = (run) =>
    el("input", {
      type: "checkbox",
      checked: chosen.has(run.id),
      "aria-label": `Choose ${run.name}`,
      "data-key": `tick:${run.id}`,
      onchange: () => onChoose(run),
    });
  const columns = [
    { title: "", class: "narrow", cell: tick },
    { title: "Run", class: "name", cell: name },
    {
      title: "Verdict",
      class: "standing",
      cell: (run) => standing(run, baseline, culprits[run.id] ?? []),
    },
    {
      title: "Model",
      class: "muted",
      cell: (run) => format.shorten(run.model.split("/").at(-1), 40),
    },
    page.items.some((run) => run.git) && {
      title: "Commit",
      class: "muted",
      cell: (run) => format.shorten(format.commit(run.git) ?? "", 32),
    },
    { title: "Tokens", numeric: true, cell: (run) => format.count(run.tokens) },
    { title: "Size", numeric: true, cell: (run) => format.bytes(run.bytes) },
    { title: "Started", class: "narrow", cell: started },
    "admin" in document.body.dataset && {
      title: "",
      numeric: true,
      cell: (run) => actions(run, onChange),
    },
  ];
  return table(columns.filter(Boolean), page.items, {
    rowClass: (run) => chosen.has(run.id) && "chosen",
  });
}

function name(run) {
  const filter = (tag) =>
    address.set({ tag: [...new Set([...address.all("tag"), tag])], offset: null });
  return [
    el(
      "a",
      { href: address.link("run", { run: run.id }), "data-key": `run:${run.id}` },
      el("bdi", breakable(run.name)),
    ),
    run.state === "live" && liveBadge(),
    runBadges(run),
    run.tags.map((tag) =>
      el(
        "button.chip",
        { title: "Show runs with this tag", onclick: () => filter(tag) },
        el("bdi", tag),
      ),
    ),
  ];
}

function standing(run, baseline, culprits) {
  const checks =
    run.failed_checks > 0 &&
    el(
      "a",
      { href: address.link("run", { run: run.id, tab: "checks" }) },
      badge("Failed checks", "bad"),
    );
  if (run.is_baseline) return [badge("Baseline", "accent"), checks];
  if (!baseline) return checks || el("span.muted", "–");
  if (run.is_aside) return checks || el("span.muted", "Not held against the baseline");
  const href = address.link("compare", { baseline: baseline.id, candidate: run.id });
  const link = (content) => el("a", { href, "data-key": `verdict:${run.id}` }, content);
  return [
    link(run.verdict ? verdictBadge(run.verdict) : badge("Comparing…")),
    run.verdict && run.pending && badge("updating", "plain", "Newer frames are not yet judged"),
    gateBadges(run),
    checks,
    culprits.length > 0 &&
      el("a", { href, tabindex: -1 }, el("code", format.moduleName(culprits[0].module))),
    culprits.length > 1 && el("span.muted", `+${culprits.length - 1}`),
    run.summary !== "" && el("p.muted.fine.reason", { title: run.summary }, run.summary),
  ];
}

const started = ({ started_at }) =>
  el(
    "time.muted",
    { datetime: started_at, title: new Date(started_at).toLocaleString() },
    format.ago(started_at),
  );

function actions(run, onChange) {
  const button = (text, action, disabled) =>
    el(
      "button.small.quiet",
      { disabled, "data-key": `${text}:${run.id}`, onclick: () => action(run, onChange) },
      text,
    );
  return [
    button("Set baseline", setBaseline, run.is_baseline),
    button("Tags", editTags),
    button("Delete", deleteRun, run.is_baseline),
  ];
}
