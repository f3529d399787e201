// The results of the in-process checks.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import * as format from "lib/format.js";
import { statusBadge } from "parts/badges.js";
import { figures } from "parts/cards.js";
import { segmented } from "parts/controls.js";
import { empty, errorSlot, snippet } from "parts/notices.js";
import { currentOffset, pager, table } from "parts/table.js";

const PAGE = 50;
const CHECKS = [
  ["", "All checks"],
  ["shadow", "Shadow"],
  ["check_ops", "Operators"],
  ["perturb", "Perturbation"],
];
const STATUSES = [
  ["failed", "Failed"],
  ["error", "Could not run"],
  ["skipped", "Skipped"],
  ["passed", "Passed"],
];
const COLUMNS = [
  { title: "Result", class: "narrow", cell: (result) => statusBadge(result.status) },
  { title: "Check", class: "narrow", cell: (result) => result.check },
  {
    title: "Module",
    cell: ({ module, op }) => [el("code", format.moduleName(module)), op && el("p.muted", op)],
  },
  { title: "Evidence", cell: evidence },
  { title: "Calls", numeric: true, cell: (result) => format.count(result.calls) },
  { title: "First step", numeric: true, cell: (result) => String(result.step) },
  { title: "Rank", numeric: true, cell: (result) => String(result.rank) },
];

function evidence({ message, metrics }) {
  const numbers = Object.entries(metrics).map(
    ([name, value]) =>
      `${name} ${value == null ? "not finite" : format.number(value, name === "cosine" ? 6 : 3)}`,
  );
  return [message && el("p", message), el("p.muted.fine", numbers.join(" · "))];
}

export function checksTab(run) {
  const errors = errorSlot();
  const content = el("section.card");
  const load = api.latestOnly(() =>
    api.get(`runs/${run}/checks`, {
      ...address.pick("check", "status", "since", "until"),
      limit: PAGE,
      offset: currentOffset(),
    }),
  );

  async function refresh() {
    const page = await load();
    if (!page) return;
    if (!Object.values(page.calls).some(Boolean) && !address.has("check"))
      return void fill(content, noChecks());
    fill(
      content,
      figures(
        STATUSES.map(([status, label]) => [label, format.plural(page.calls[status] ?? 0, "call")]),
      ),
      el(
        ".toolbar",
        segmented("check", "Check", CHECKS, { offset: null }),
        segmented("status", "Result", [["", "All results"], ...STATUSES], { offset: null }),
      ),
      page.items.length ? table(COLUMNS, page.items) : empty("No result matches these filters"),
      pager(page),
    );
  }
  address.watch(["check", "status", "offset"], () =>
    refresh().then(() => errors.show(null), errors.show),
  );
  return { node: el(".slot", errors.node, content), refresh };
}

function noChecks() {
  return empty(
    "No in-process check ran",
    "These find a faulty kernel with no baseline run. Set one of them when you record:",
    snippet(
      [
        "LAYERDIFF_SHADOW='*'     # rerun modules in higher precision",
        "LAYERDIFF_CHECK_OPS=1    # compare each operator with the CPU",
        "LAYERDIFF_PERTURB='*'    # rerun modules on slightly changed inputs",
      ].join("\n"),
    ),
  );
}
