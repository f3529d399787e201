// What `layerdiff isolate` adds: the harm of each module's own error.
import { el } from "lib/dom.js";
import { count, moduleName, number, plural } from "lib/format.js";
import { axis, draw, logAxis, plain } from "lib/plot.js";
import { color } from "lib/theme.js";
import { card } from "parts/cards.js";
import { layerMetric } from "parts/grades.js";
import { snippet } from "parts/notices.js";

const BARS = 12;
const BAR_HEIGHT = 20;

const harmful = ({ layers }) =>
  layers.filter((each) => each.harm > 0).sort((a, b) => b.harm - a.harm);

export function harmCard(report, chart) {
  const { recommendation: advice } = report;
  const all = harmful(report).length;
  if (!all) return null;
  chart.style.height = `${Math.min(all, BARS) * BAR_HEIGHT + 84}px`;
  return card(
    ["Harm by module", el("span.aside", "the mean KL that a module's own error causes alone")],
    chart,
    all > BARS &&
      el("p.muted", `The ${BARS} most harmful of ${count(all)}. The table has them all.`),
    advice && [
      el(
        "p",
        `Keeping these ${plural(advice.modules.length, "module")} in high precision took the ` +
          `mean KL from ${number(advice.kl_before)} to ${number(advice.kl_after)}:`,
      ),
      snippet(advice.rules),
    ],
  );
}

export function drawHarm(node, report, onOpen) {
  const layers = harmful(report).slice(0, BARS);
  if (!layers.length) return null;
  const blamed = new Set(report.culprits.map((culprit) => culprit.module));
  const [x, y] = [layers.map((layer) => layer.harm), [...layers.keys()]];
  const describe = (layer) =>
    `<b>${plain(moduleName(layer.module))}</b><br>harm ${layerMetric(layer, "harm")}` +
    `<br>own error ${layerMetric(layer, "own_error")}`;
  // A path's end tells modules apart, so a long one loses its start.
  const most = Math.floor(node.clientWidth / 12);
  const label = (path) => plain(path.length > most ? `…${path.slice(1 - most)}` : path);
  const figure = () => ({
    traces: [
      {
        type: "bar",
        orientation: "h",
        x,
        y,
        hovertext: layers.map(describe),
        hoverinfo: "text",
        marker: { color: layers.map((l) => color(blamed.has(l.module) ? "culprit" : "series-1")) },
      },
    ],
    layout: {
      margin: { l: 8, r: 8, t: 8, b: 44 },
      xaxis: axis({ ...logAxis(x, "nats, log scale"), fixedrange: true }),
      yaxis: axis({
        tickvals: y,
        ticktext: layers.map((layer) => label(moduleName(layer.module))),
        ticklabelstandoff: 6,
        autorange: "reversed",
        showgrid: false,
        fixedrange: true,
      }),
    },
  });
  return draw(node, figure, { onClick: onOpen && (({ y }) => onOpen(layers[y].module)) });
}
