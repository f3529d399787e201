// Error against depth, over the band that noise explains.
import { el } from "lib/dom.js";
import { moduleName } from "lib/format.js";
import { axis, draw, errorAxis, lineMarkers, plain } from "lib/plot.js";
import { color } from "lib/theme.js";
import { layerMetric } from "parts/grades.js";

const positive = (value) => (value > 0 ? value : null);

export const hasDepthCurve = (report) =>
  report.layers.some((layer) => layer.rel_l2 > 0 || layer.nonfinite_rows > 0);

export function depthKey({ layers, culprits }) {
  const key = (shape, shade, text) =>
    el("span", el(`i.swatch.${shape}`, { style: { background: `var(--${shade})` } }), text);
  return [
    key("line", "series-1", "Median token"),
    key("line", "series-faint", "Worst"),
    key("box", "band", "Noise"),
    culprits.length > 0 && key("diamond", "culprit", "Culprit"),
    layers.some((layer) => layer.identical) && key("line", "muted", "Identical"),
    layers.some((layer) => layer.nonfinite_rows) && key("line", "nonfinite", "NaN or Inf"),
  ];
}

export function drawDepth(node, report, onOpen) {
  const onClick = onOpen && (({ x }) => onOpen(report.layers[x].module));
  return draw(node, () => figure(report), { onClick });
}

function figure({ layers, culprits }) {
  const x = layers.map((_, index) => index);
  const typical = layers.map((layer) => positive(layer.median_row_rel_l2 ?? layer.rel_l2));
  const worst = layers.map((layer) => positive(layer.worst_row_rel_l2));
  const noise = layers.map((layer) => positive(layer.noise_rel_l2));
  const yaxis = errorAxis([...typical, ...worst, ...noise]);
  const [low, high] = yaxis.range;
  const text = layers.map(
    (layer) =>
      `<b>${plain(moduleName(layer.module))}</b>` +
      `<br>median token ${layerMetric(layer, "median_row_rel_l2")}` +
      `<br>worst token ${layerMetric(layer, "worst_row_rel_l2")}` +
      `<br>noise ${layerMetric(layer, "noise_rel_l2")}` +
      (layer.nonfinite_rows ? `<br>${layer.nonfinite_rows} rows with NaN or Inf` : ""),
  );
  const line = (name, y, shade, width) => ({
    x,
    y,
    name,
    text,
    hoverinfo: "text",
    line: { color: color(shade), width },
    ...lineMarkers(y, 40),
  });
  const points = (name, indices, y, marker) =>
    indices.length > 0 && {
      x: indices,
      y: indices.map(y),
      name,
      marker,
      mode: "markers",
      hoverinfo: "text",
      text: indices.map((index) => text[index]),
    };
  const blamed = new Set(culprits.map((culprit) => culprit.module));
  const top = 10 ** (high - (high - low) / 30);
  return {
    traces: [
      {
        x,
        y: noise,
        name: "Noise",
        mode: "lines",
        hoverinfo: "skip",
        connectgaps: true,
        fill: "tozeroy",
        fillcolor: color("band"),
        line: { width: 0, shape: "hvh" },
      },
      line("Worst token", worst, "series-faint", 1),
      line("Median", typical, "series-1", 1.4),
      points(
        "Identical",
        x.filter((i) => layers[i].identical),
        () => 10 ** (low + (high - low) / 50),
        {
          color: color("muted"),
          symbol: "square",
          size: 3,
        },
      ),
      points(
        "NaN or Inf",
        x.filter((i) => layers[i].nonfinite_rows),
        () => top,
        {
          color: color("nonfinite"),
          symbol: "square",
          size: 4,
        },
      ),
      points(
        "Culprit",
        x.filter((i) => blamed.has(layers[i].module)),
        (i) => (layers[i].nonfinite_rows ? top : (worst[i] ?? typical[i] ?? top)),
        {
          color: color("culprit"),
          symbol: "diamond",
          size: 9,
          line: { color: color("surface"), width: 1 },
        },
      ),
    ].filter(Boolean),
    layout: {
      xaxis: axis({ title: "modules, in the order they finish", showgrid: false }),
      yaxis: axis(yaxis),
      showlegend: false,
    },
  };
}
