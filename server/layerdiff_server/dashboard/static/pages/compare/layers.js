// Every module's numbers, with the grade that its operator class gives.
import * as address from "lib/address.js";
import { el } from "lib/dom.js";
import { count } from "lib/format.js";
import { badge, statusBadge } from "parts/badges.js";
import { card, precisionKey } from "parts/cards.js";
import { select } from "parts/controls.js";
import { CLASSES, headline, layerMetric, METRICS } from "parts/grades.js";
import { currentOffset, pager, sortedTable } from "parts/table.js";

export const LAYER_PARAMETERS = ["sort", "offset", "grade"];
const PAGE = 15;
const GRADES = ["safe", "accepted", "warn", "fail", "at fault"];
const ISOLATED = ["harm", "own_error", "worst_row_rel_l2", "gain", "snr_db"];
const NUMBERS = ["rel_l2", "median_row_rel_l2", "worst_row_rel_l2", "gain", "snr_db", "cosine"];

const worstOf = (metric) =>
  metric === "gain" ? null : metric === "snr_db" || metric === "cosine" ? -Infinity : Infinity;
const concern = (layer) => (layer.identical ? -1 : (layer.gain ?? 0));

/** Until the reader sorts it, culprits lead, then the most gain. An isolation sorts by harm. */
export function layersCard(report, moduleLink) {
  if (!report.layers.length) return null;
  const blamed = new Set(report.culprits.map((culprit) => culprit.module));
  const grade = address.get("grade");
  const rows = report.layers
    .map((layer, order) => ({ ...layer, order }))
    .filter((layer) => !grade || layer.grade === grade)
    .sort((a, b) => +blamed.has(b.module) - +blamed.has(a.module) || concern(b) - concern(a));
  const tally = (name) => report.layers.filter((layer) => layer.grade === name).length;
  const grades = GRADES.filter(tally).map((name) => [name, `${name} (${count(tally(name))})`]);
  const page = { total: rows.length, offset: currentOffset(), limit: PAGE };
  const columns = [
    {
      title: "Module",
      key: "order",
      class: "path",
      rising: true,
      sort: (layer) => layer.order,
      cell: (layer) => [
        moduleLink(layer.module),
        blamed.has(layer.module) && badge("culprit", "bad"),
        layer.nonfinite_rows > 0 && badge("NaN or Inf", "bad"),
        layer.identical && badge("identical"),
      ],
    },
    ...(report.proof ? ISOLATED : NUMBERS).map((metric) => ({
      title: METRICS[metric],
      key: metric,
      numeric: true,
      rising: metric === "snr_db" || metric === "cosine",
      sort: (layer) => (layer.nonfinite_rows ? worstOf(metric) : layer[metric]),
      cell: (layer) => layerMetric(layer, metric),
    })),
    {
      title: "Class",
      key: "class",
      class: "nowrap",
      rising: true,
      sort: (layer) => layer.operator_class,
      cell: (layer) => [
        badge(layer.operator_class, "plain", CLASSES[layer.operator_class]),
        el("span", headline(layer)),
      ],
    },
    {
      title: "Grade",
      key: "grade",
      sort: (layer) => GRADES.indexOf(layer.grade),
      cell: (layer) => (layer.grade ? statusBadge(layer.grade) : "–"),
    },
  ];
  return card(
    [
      "Modules",
      select("grade", "Grade", [["", "All grades"], ...grades], { offset: null }),
      precisionKey(),
    ],
    sortedTable(columns, rows, page, report.layers.some((layer) => layer.harm > 0) ? "harm" : ""),
    el(
      ".table-foot",
      el(
        "span.muted",
        "A grade rates the size of an error, inherited or not. Gain shows who adds it.",
      ),
      pager(page),
    ),
  );
}
