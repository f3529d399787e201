// The module page's charts along the tokens. `at` is the place of the chosen token.
import { COMPARED_STATES, STATE } from "heatmap/cells.js";
import * as format from "lib/format.js";
import { axis, errorAxis, lineMarkers, plain } from "lib/plot.js";
import { color, colors } from "lib/theme.js";

const TICKS = 8;
const STATE_COLORS = {
  [STATE.IDENTICAL]: "muted",
  [STATE.ALL_ZERO]: "all-zero",
  [STATE.NONFINITE]: "nonfinite",
};

const caption = ({ text, position }) => `<b>${plain(format.token(text))}</b> position ${position}`;

function line(series, name, values, style, shown = (value) => format.number(value, 4)) {
  return {
    name,
    y: values,
    line: { width: 1.5, ...style },
    ...lineMarkers(values, 80),
    hoverinfo: "text",
    text: series.tokens.map((t, i) => `${caption(t)}<br>${name} ${shown(values[i])}`),
  };
}

function layout({ tokens }, at, yaxis) {
  const every = Math.ceil(tokens.length / TICKS);
  const tickvals = tokens.map((_, place) => place).filter((place) => place % every === 0);
  const ticktext = tickvals.map((place) => String(tokens[place].position));
  const chosen = { type: "line", yref: "paper", x0: at, x1: at, y0: 0, y1: 1, layer: "below" };
  return {
    xaxis: axis({
      title: format.positionTitle(tokens.some(({ request }) => request !== tokens[0].request)),
      tickvals,
      ticktext,
      showgrid: false,
      range: [-1, tokens.length],
    }),
    yaxis: axis({ ...yaxis, fixedrange: true }),
    uirevision: null,
    shapes: at < 0 ? [] : [{ ...chosen, line: { color: color("muted"), width: 1, dash: "dot" } }],
  };
}

export function errorFigure(series, at, layer) {
  const [first, second] = colors("series");
  const positive = (values) => values.map((value) => (value > 0 ? value : null));
  const error = (precision) => (value) => format.measured(value, precision, "rel_l2");
  const noise = layer?.noise_rel_l2;
  /** @type {object[]} */
  const traces = [
    line(
      series,
      "Total error",
      positive(series.rel_l2),
      { color: first, width: 2.5 },
      error(layer?.precision.rel_l2),
    ),
    line(
      series,
      "Added here",
      positive(series.added),
      { color: second, width: 1.2 },
      error("estimate"),
    ),
  ];
  if (noise > 0) {
    traces.unshift({
      name: "Noise",
      y: series.tokens.map(() => noise),
      mode: "lines",
      hoverinfo: "skip",
      fill: "tozeroy",
      fillcolor: color("band"),
      line: { width: 0 },
    });
  }
  // States have no number, so they lie along the edge, on an axis of their own.
  for (const [state, shade] of Object.entries(STATE_COLORS)) {
    const x = series.state.flatMap((value, place) => (value === Number(state) ? place : []));
    if (!x.length) continue;
    traces.push({
      x,
      name: COMPARED_STATES[state],
      mode: "markers",
      yaxis: "y2",
      hoverinfo: "text",
      y: x.map(() => (Number(state) === STATE.IDENTICAL ? 0.03 : 0.97)),
      text: x.map((place) => `${caption(series.tokens[place])}<br>${COMPARED_STATES[state]}`),
      marker: { color: color(shade), symbol: "square", size: 7 },
    });
  }
  const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  const yaxis = errorAxis([...series.rel_l2, noise], "relative L2"); // added error may fall below
  return { traces, layout: { ...layout(series, at, yaxis), yaxis2 } };
}

function bothRuns(series, name, showlegend = true) {
  return [
    line(series, "Baseline", series[`baseline_${name}`], { color: color("muted") }),
    line(series, "Candidate", series[`candidate_${name}`], { color: color("series-1") }),
  ].map((trace) => ({ ...trace, showlegend, legendgroup: trace.name }));
}

export function normFigure(series, at) {
  const norms = [...series.baseline_norm, ...series.candidate_norm].filter((norm) => norm != null);
  // The first token's norm can dwarf the others', but a log axis would hide zeros.
  const wide = Math.min(...norms) > 0 && Math.max(...norms) > 20 * Math.min(...norms);
  return {
    traces: bothRuns(series, "norm"),
    layout: layout(series, at, { type: wide ? "log" : "linear" }),
  };
}

export function rangeFigure(series, at) {
  const traces = [...bothRuns(series, "max"), ...bothRuns(series, "min", false)];
  return { traces, layout: layout(series, at, {}) };
}
