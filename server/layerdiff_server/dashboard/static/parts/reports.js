// The list of reports of every kind, on the home page and on a run's page.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import { ago, during } from "lib/format.js";
import { LIVE, poll } from "lib/poll.js";
import { badge, gateBadges, verdictBadge } from "parts/badges.js";
import { card } from "parts/cards.js";
import { prose } from "parts/notices.js";
import { currentOffset, pager } from "parts/table.js";

const PAGE = 8;
const KINDS = {
  comparison: "",
  isolation: "Isolation of ",
  audit: "Audit of ",
  check: "Check of ",
};

/** Keeps itself current. It is empty while there is no report. */
export function reportList(filters) {
  const node = el(".slot");
  let shown;
  async function step() {
    const page = await api.get("reports", {
      ...filters,
      limit: PAGE,
      offset: currentOffset("reports"),
    });
    const state = JSON.stringify([page, new Date().getMinutes()]); // the list tells ages
    if (state !== shown) {
      const list = el("ul.reports", page.items.map(entry));
      fill(node, page.total > 0 && card(["Reports", pager(page, "reports")], list));
    }
    shown = state;
    return 2 * LIVE;
  }
  address.watch(
    ["reports"],
    poll(step, () => {}),
  ); // the page's own request reports any error
  return node;
}

function entry(report) {
  const { kind, baseline, candidate, since, until } = report;
  const against = baseline && kind !== "check" && [" against ", el("bdi", baseline.name)];
  return el(
    "li",
    verdictBadge(report.verdict),
    el(
      "p",
      el("a", { href: `./${report.address}` }, KINDS[kind], el("bdi", candidate.name), against),
      gateBadges(report),
      (since || until) && badge(during(since, until)),
      report.outdated &&
        badge(
          "outdated",
          "plain",
          "Its runs have grown, or the analysis or the gates have changed",
        ),
      el("time.muted", { datetime: report.made_at }, ago(report.made_at)),
    ),
    el("p.muted.reason", { title: report.summary }, prose(report.summary)),
  );
}
