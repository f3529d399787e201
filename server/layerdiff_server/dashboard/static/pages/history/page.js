// A module's error, or the output's, across the project's runs.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import * as format from "lib/format.js";
import { draw } from "lib/plot.js";
import { IDLE, LIVE, poll } from "lib/poll.js";
import { historyFigure, reading, SERIES } from "pages/history/figure.js";
import { badge, gateBadges, runBadges, verdictBadge } from "parts/badges.js";
import { card, precisionKey } from "parts/cards.js";
import { multiple, segmented, select } from "parts/controls.js";
import { frame, setTitle } from "parts/frame.js";
import { empty, errorSlot } from "parts/notices.js";
import { currentOffset, pager, table } from "parts/table.js";

const NAMED = 3;

const errors = errorSlot();
const [against, content, story, toolbar, chart, list] = [
  el("span.muted"),
  el(".slot"),
  el(".slot"),
  el(".toolbar"),
  el(".chart.tall"),
  el(".slot"),
];
const chartCard = el("section.card", toolbar, chart);
setTitle("History");
frame("history").append(el("header.page-head", el("h1", "History"), against), errors.node, content);

const load = api.latestOnly(() =>
  api.get("views/history", { ...address.pick("module", "tag"), offset: currentOffset() }),
);
let shown;

const refresh = poll(async () => {
  const view = await load();
  const state = JSON.stringify([view, location.search]);
  if (view && state !== shown) {
    shown = state;
    await render(view);
  }
  return view?.points.some(({ run }) => run.pending || run.state === "live") ? LIVE : IDLE;
}, errors.show);
address.watch(["module", "tag", "offset", "metric"], refresh);

async function render({ baseline, points, modules, page, tags, stories, has_series }) {
  if (!baseline) {
    const runs = el("a.button", { href: address.link("") }, "Go to the runs");
    const advice =
      "History follows each run's error against it. Set one in the list, or with `layerdiff baseline set RUN`.";
    return fill(content, el("section.card", empty("This project has no baseline", advice, runs)));
  }
  const comparison = (run) =>
    run.is_baseline
      ? address.link("run", { run: run.id })
      : address.link("compare", { baseline: baseline.id, candidate: run.id });
  const offered = address.has("module") ? SERIES.filter(([name]) => name !== "kl") : SERIES;
  const metric = (offered.find(([name]) => name === address.get("metric")) ?? offered[0])[0];

  if (!chartCard.isConnected) fill(content, story, chartCard, list);
  fill(against, "each run against ", el("bdi", baseline.name));
  const named = (series) => has_series && (series || "As the baseline");
  fill(
    story,
    stories.map((each) => tell(each, named(each.series), points, comparison)),
  );
  fill(
    toolbar,
    select("module", "Module", [
      ["", "The model's output"],
      ...modules.filter(Boolean).map((m) => [m, m]),
    ]),
    segmented("metric", "Metric", offered),
    multiple(
      "tag",
      "Tag",
      tags.map((tag) => [tag, tag]),
      { offset: null },
    ),
  );
  toolbar.firstChild.classList.add("wide");
  fill(
    list,
    card(
      [
        points.some(({ run }) => run.git) ? "Runs, newest commit first" : "Runs, newest first",
        precisionKey(),
      ],
      runsTable(points.toReversed(), named, comparison),
      pager(page),
    ),
  );
  await draw(chart, () => historyFigure(points, metric, stories), {
    onClick: ({ x }) => location.assign(comparison(points[x].run)),
  });
}

function tell({ first, after, unjudged, finding, gate, fixed_by }, series, points, comparison) {
  const fault = finding ?? gate;
  function link(run) {
    const isAmbiguous = points.some((p) => p.run.id !== run.id && p.run.name === run.name);
    const mark = format.commit(run.git) ?? run.id.slice(0, 8);
    const name = el("a", { href: comparison(run) }, el("bdi", run.name));
    return [name, (isAmbiguous || run.git) && ` (${mark})`];
  }
  return el(
    fixed_by == null ? "p.notice.bad" : "p.notice",
    series && el("strong", el("bdi", series), ": "),
    after == null
      ? ["The earliest regression here is ", link(first)]
      : ["The latest regression starts with ", link(first), ", after ", link(after)],
    fault ? [finding ? ". At fault: " : ". Failed gate: ", el("code", fault)] : ".",
    unjudged.length > 0 && [
      fault && ".",
      " It may have come earlier, with ",
      unjudged.slice(0, NAMED).map((run, n) => [n > 0 && " or ", link(run)]),
      unjudged.length > NAMED && ` or ${unjudged.length - NAMED} more`,
      ", which could not be judged.",
    ],
    fixed_by != null && [fault && !unjudged.length && ".", " Fixed by ", link(fixed_by), "."],
  );
}

function runsTable(points, named, comparison) {
  const standing = ({ run }) =>
    run.is_baseline
      ? badge("Baseline", "accent")
      : run.verdict
        ? verdictBadge(run.verdict)
        : badge("Comparing…");
  const name = (point) => [
    el("a", { href: comparison(point.run) }, el("bdi", point.run.name)),
    point.run.tags.map((tag) => badge(format.shorten(tag, 40))),
    !point.run.is_baseline && named(point.series) && badge(named(point.series), "accent"),
    el("p.muted", format.runDetails(point.run)),
  ];
  return table(
    [
      { title: "Run", class: "name", cell: name },
      {
        title: "Verdict",
        cell: (point) => [
          standing(point),
          gateBadges(point.run),
          point.run.failed_checks > 0 && badge("Failed checks", "bad"),
          runBadges(point.run),
        ],
      },
      {
        title: "At fault",
        cell: ({ findings }) => findings?.slice(0, 2).map((title) => el("p", el("code", title))),
      },
      ...SERIES.map(([metric, title]) => ({
        title,
        numeric: true,
        cell: (point) => reading(point, metric),
      })),
      {
        title: "Started",
        class: "narrow",
        cell: ({ run }) => el("span.muted", format.ago(run.started_at)),
      },
    ],
    points,
  );
}
