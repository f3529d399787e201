// A module's totals, and the modules that it reads from and feeds.
import { el } from "lib/dom.js";
import { count, moduleName } from "lib/format.js";
import { badge, statusBadge } from "parts/badges.js";
import { card, facts, precisionKey } from "parts/cards.js";
import { CLASSES, headline, layerMetric, METRICS } from "parts/grades.js";
import { table } from "parts/table.js";

export function metricsCard(layer) {
  const numbers = Object.entries(METRICS).filter(([metric]) => layer[metric] != null);
  return card(
    [`All ${count(layer.tokens)} tokens`, layer.identical && badge("identical"), precisionKey()],
    facts([
      ...numbers.map(([metric, label]) => [label, layerMetric(layer, metric)]),
      layer.nonfinite_rows > 0 && ["Rows with NaN or Inf", count(layer.nonfinite_rows)],
      layer.zero_rows > 0 && ["Rows all zero", count(layer.zero_rows)],
      layer.grade && ["Grade", statusBadge(layer.grade)],
    ]),
    el(
      "p.muted",
      `Class ${layer.operator_class} (${CLASSES[layer.operator_class]}) is graded on ${headline(layer)}.`,
    ),
    layer.matched && el("p.muted", `Baseline side: ${layer.matched}`),
  );
}

export function neighboursCard(report, module, { inputs, consumers }, moduleAddress) {
  const layers = new Map(report.layers.map((layer) => [layer.module, layer]));
  const blamed = new Set(report.culprits.map((culprit) => culprit.module));
  const row = (role, inside) => (each) => [
    each.own_code ? inside : role,
    each.module,
    each.own_code,
  ];
  const rows = [
    ...inputs.map(row("Input", "Input, made inside")),
    ["This", module],
    ...consumers.map(row("Consumer", "Read inside")),
  ];
  function link([role, name]) {
    const text = el("code", moduleName(name));
    return [
      role !== "This" && layers.has(name) ? el("a", { href: moduleAddress(name) }, text) : text,
      blamed.has(name) && badge("culprit", "bad"),
    ];
  }
  const columns = [
    { title: "", class: "narrow", cell: ([role]) => el("span.muted", role) },
    { title: "Module", cell: link },
    ...["median_row_rel_l2", "worst_row_rel_l2", "gain"].map((metric) => ({
      title: METRICS[metric],
      numeric: true,
      // A parent's numbers are those of its output, which is another tensor.
      cell: ([, name, inside]) =>
        layers.has(name) && !inside ? layerMetric(layers.get(name), metric) : "–",
    })),
  ];
  return card(
    "Inputs and consumers",
    table(columns, rows, { rowClass: ([role]) => role === "This" && "chosen" }),
    (!inputs.length || !consumers.length) &&
      el(
        "p.muted",
        "A tensor that passes through a parent's own code, such as a sum, links to no module.",
      ),
  );
}
