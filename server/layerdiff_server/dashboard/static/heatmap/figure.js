// The Plotly figure of a heatmap, with the output's KL beneath it.

import { hasHoles, LEVELS, STATE } from "heatmap/cells.js";
import { shorten, token } from "lib/format.js";
import { axis, plain } from "lib/plot.js";
import { color, colors } from "lib/theme.js";

export const LABEL_HEIGHT = 13;
const LABELLED_ROWS = 120; // up to here the page scrolls; beyond, the rows shrink to fit
const KL_HEIGHT = 56;
const KL_GAP = 10;
const MOST_DIVIDERS = 40;

export const screenHeight = () => Math.min(Math.max(innerHeight - 240, 420), 1000);

/** Sizes in pixels. The labels and the pointer are laid over the figure by these. */
export function measure(heatmap, width) {
  const rows = heatmap.rows.headings.length;
  const fitting = Math.min(Math.floor(screenHeight() / rows), 26);
  const height = rows <= LABELLED_ROWS ? rows * Math.max(fitting, LABEL_HEIGHT) : screenHeight();
  const cellWidth = width / heatmap.columns.headings.length;
  const ticks = columnTicks(heatmap.columns, cellWidth);
  const below = heatmap.kl ? KL_HEIGHT + KL_GAP : 0;
  // Module types head their columns, as in a table. Tokens go below, beside their KL.
  const [top, bottom] = ticks.named ? [ticks.room, 2] : [0, ticks.room];
  return { width, height, cellWidth, cellHeight: height / rows, below, ticks, top, bottom };
}

function columnTicks({ headings, title }, cellWidth) {
  const named = title === "module type";
  const worded = cellWidth >= 11 && headings.some((heading) => heading.text);
  const every = Math.ceil((named || worded ? 11 : title === "time" ? 170 : 56) / cellWidth);
  const places = headings.map((_, index) => index).filter((index) => index % every === 0);
  const texts = places.map((index) => {
    const { label, text } = headings[index];
    return worded ? `${shorten(token(text.trim() || text), 9)}  ${label}` : shorten(label, 26);
  });
  const longest = Math.max(...texts.map((text) => text.length));
  const angle = named || worded ? -90 : 0;
  return { places, texts, named, angle, room: angle ? 12 + longest * 5 : 24 };
}

export function figure(heatmap, size) {
  const rows = heatmap.rows.headings.length;
  const columns = heatmap.columns.headings.length;
  const inner = size.height + size.below;
  const gap = Math.min(size.cellWidth, size.cellHeight) >= 9 && !hasHoles(heatmap) ? 1 : 0;
  const common = { type: "heatmap", showscale: false, hoverinfo: "skip", xgap: gap, ygap: gap };
  const scale = colors("scale");
  const special = [color("identical"), color("identical"), color("all-zero"), color("nonfinite")];
  const { states, levels, values } = heatmap;
  const hasValue = (cell) => states[cell] === STATE.MEASURED && !Number.isNaN(values[cell]);
  const isSpecial = (state) => state !== STATE.ABSENT && state !== STATE.MEASURED;

  /** @type {object[]} */
  const traces = [
    {
      ...common,
      name: "values",
      z: matrix(rows, columns, (cell) => (hasValue(cell) ? levels[cell] : null)),
      zmin: 0,
      zmax: LEVELS,
      colorscale: scale.map((stop, index) => [index / (scale.length - 1), stop]),
    },
  ];
  if (states.some(isSpecial)) {
    traces.push({
      ...common,
      name: "states",
      z: matrix(rows, columns, (cell) => (isSpecial(states[cell]) ? states[cell] : null)),
      zmin: STATE.IDENTICAL,
      zmax: STATE.NONFINITE,
      colorscale: special.map((stop, index) => [index / (special.length - 1), stop]),
    });
  }
  if (heatmap.kl) {
    traces.push({
      type: "bar",
      name: "kl",
      y: heatmap.kl,
      yaxis: "y2",
      marker: { color: color("series-1"), line: { width: 0 } },
    });
  }
  const bare = { showgrid: false, automargin: false };
  const layout = {
    width: size.width,
    height: size.top + inner + size.bottom,
    margin: { l: 0, r: 0, t: size.top, b: size.bottom },
    showlegend: false,
    bargap: gap ? 0.15 : 0,
    uirevision: null,
    xaxis: axis({
      ...bare,
      range: [-0.5, columns - 0.5],
      anchor: heatmap.kl ? "y2" : "y",
      side: size.top ? "top" : "bottom",
      tickvals: size.ticks.places,
      ticktext: size.ticks.texts.map(plain),
      tickangle: size.ticks.angle,
      ticklabeloverflow: "allow",
      tickfont: { size: 10 },
    }),
    yaxis: { visible: false, range: [rows - 0.5, -0.5], domain: [size.below / inner, 1] },
    shapes: dividers(heatmap.columns.headings),
  };
  if (heatmap.kl) {
    layout.yaxis2 = { visible: false, domain: [0, KL_HEIGHT / inner], rangemode: "tozero" };
  }
  return { traces, layout };
}

function matrix(rows, columns, valueAt) {
  return Array.from({ length: rows }, (_, row) => {
    const line = new Array(columns);
    for (let column = 0; column < columns; column++) line[column] = valueAt(row * columns + column);
    return line;
  });
}

function dividers(headings) {
  const places = headings.flatMap((heading, index) => (heading.starts_group && index ? index : []));
  if (places.length > MOST_DIVIDERS) return [];
  return places.map((index) => ({
    type: "line",
    yref: "paper",
    x0: index - 0.5,
    x1: index - 0.5,
    y0: 0,
    y1: 1,
    line: { color: color("text"), width: 1 },
  }));
}
