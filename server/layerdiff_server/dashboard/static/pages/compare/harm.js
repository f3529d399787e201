// What `layerdiff isolate` adds: the harm of each module's own error, and the proof.
import { el } from "../../lib/dom.js";
import { measured, moduleName, number, plural } from "../../lib/format.js";
import { axis, draw, logAxis, plain } from "../../lib/plot.js";
import { color } from "../../lib/theme.js";
import { card } from "../../parts/cards.js";
import { snippet } from "../../parts/notices.js";

const harmful = (report) => report.layers.filter((layer) => layer.harm > 0);

export function harmCard(report, chart) {
  const { proof, recommendation: advice, culprits } = report;
  if (!proof) return null;
  const hasKl = proof.kl_before != null;
  const [before, after] = ["before", "after"].map((when) =>
    number(proof[`${hasKl ? "kl" : "rel_l2"}_${when}`]),
  );
  return card(
    ["Harm by layer", el("span.aside", "the mean KL that a module's own error causes")],
    harmful(report).length > 0 && chart,
    el(
      "p",
      `The output's ${hasKl ? "mean KL" : "relative error"} is ${before}.`,
      culprits.length > 0 && ` With the culprits' tensors replaced, it is ${after}.`,
    ),
    advice && [
      el(
        "p",
        `Keeping these ${plural(advice.modules.length, "module")} in high precision took the ` +
          `mean KL to ${number(advice.kl_after)}:`,
      ),
      snippet(advice.rules),
    ],
  );
}

export function drawHarm(node, report, onOpen) {
  const layers = harmful(report);
  if (!layers.length) return null;
  const blamed = new Set(report.culprits.map((culprit) => culprit.module));
  const y = layers.map((layer) => layer.harm);
  const describe = ({ module, harm, own_error }) =>
    `<b>${plain(moduleName(module))}</b><br>harm ${measured(harm, "estimate")}` +
    `<br>own error ${number(own_error)}`;
  const figure = () => ({
    traces: [
      {
        type: "bar",
        y,
        hovertext: layers.map(describe),
        hoverinfo: "text",
        marker: { color: layers.map((l) => color(blamed.has(l.module) ? "culprit" : "series-1")) },
      },
    ],
    layout: {
      xaxis: axis({ title: "modules with an error, in order", showticklabels: false }),
      yaxis: axis(logAxis(y, "nats")),
    },
  });
  return draw(node, figure, { onClick: onOpen && (({ x }) => onOpen(layers[x].module)) });
}
