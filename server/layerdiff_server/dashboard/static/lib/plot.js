// Plotly, in the page's theme.
import { painted } from "lib/dom.js";
import { RETRY } from "lib/poll.js";
import { color, onThemeChange } from "lib/theme.js";

/** Plotly reads its labels as a subset of HTML. Pass every text from a run through this. */
export function plain(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// Starting Plotly blocks the page for a while, so it waits until the text has been painted.
let loading = null;
export function loadPlotly() {
  loading ??= new Promise((resolve) => {
    const script = document.createElement("script");
    script.src = document.getElementById("plotly").getAttribute("href");
    script.onload = resolve;
    script.onerror = () => {
      loading = null;
      setTimeout(() => resolve(loadPlotly()), RETRY);
    };
    painted().then(() => document.head.append(script));
  });
  return loading;
}

/** @param {Record<string, any>} settings */
export function axis(settings = {}) {
  const { title, ...rest } = settings;
  return {
    gridcolor: color("grid"),
    linecolor: color("border"),
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    ...(rest.type === "log" && { minorloglabels: "complete", nticks: 6 }),
    ...(title && { title: { text: plain(title), standoff: 6, font: { size: 11 } } }),
    ...rest,
  };
}

/** A log axis over the positive values, wide enough to be labelled by decades. */
export function logAxis(values, title) {
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const least = logs.reduce((a, b) => Math.min(a, b), logs[0] ?? -2);
  const most = logs.reduce((a, b) => Math.max(a, b), logs[0] ?? 0);
  const margin = Math.max((most - least) / 10, 0.3, (2.2 - (most - least)) / 2);
  const range = [least - margin, most + margin];
  return { type: "log", title, range, dtick: Math.ceil((range[1] - range[0]) / 6) };
}

/** The same for relative errors, which are written as percentages. */
export const errorAxis = (values, title) => ({ ...logAxis(values, title), tickformat: ".2~p" });

/** The markers of a line. A point between two gaps has no line, so it always gets one. */
export function lineMarkers(values, mostMarked, size = 4) {
  const isAlone = (place) => values[place - 1] == null && values[place + 1] == null;
  const usual = values.length <= mostMarked ? size : 0;
  const sizes = values.map((value, place) => (value != null && isAlone(place) ? 6 : usual));
  // Plotly makes an element even for a marker of no size.
  const mode = sizes.some(Boolean) ? "lines+markers" : "lines";
  return { mode, marker: { size: sizes, opacity: 1, line: { width: 0 } } };
}

const figures = new Map();

/** `figure()` gives `{ traces, layout }`. It is called again when the theme changes. */
export async function draw(
  node,
  figure,
  { onClick = null, onZoom = null, interactive = true } = {},
) {
  await loadPlotly();
  if (!node.isConnected) return;
  for (const old of figures.keys()) {
    if (old.isConnected) continue;
    figures.delete(old);
    Plotly.purge(old);
  }
  figures.set(node, () => draw(node, figure, { onClick, onZoom, interactive }));
  const { traces, layout } = figure();
  await Plotly.react(
    node,
    traces,
    {
      font: { family: color("sans"), size: 11, color: color("muted") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 8, r: 8, t: 8, b: 8 },
      hovermode: "closest",
      hoverlabel: {
        bgcolor: color("surface"),
        bordercolor: color("border"),
        font: { family: color("sans"), size: 12, color: color("text") },
        align: "left",
      },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      uirevision: "kept",
      ...layout,
    },
    { displayModeBar: false, showTips: false, responsive: true, staticPlot: !interactive },
  );
  node.removeAllListeners("plotly_click");
  node.removeAllListeners("plotly_relayout");
  if (onClick) node.on("plotly_click", (event) => onClick(event.points[0]));
  if (onZoom) {
    node.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) onZoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
      else if ("xaxis.range" in change || "xaxis.autorange" in change) onZoom(null);
    });
  }
}

onThemeChange(() => {
  for (const redraw of [...figures.values()]) redraw();
});
