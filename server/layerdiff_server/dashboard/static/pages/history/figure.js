// The history chart.
import { measured, runDetails, shorten } from "lib/format.js";
import { axis, plain } from "lib/plot.js";
import { color } from "lib/theme.js";
import { VERDICTS } from "parts/badges.js";

export const SERIES = [
  ["worst", "Worst token"], // first, since a fault in decode alone leaves the median at zero
  ["median", "Median token"],
  ["kl", "Output KL"],
];
const SYMBOLS = {
  identical: "square",
  within_noise: "circle",
  regression: "diamond",
  inconclusive: "triangle-up",
};

const errorOf = (point, metric) => (metric === "kl" ? point.kl : point.error?.[metric]);

export function reading(point, metric) {
  if (point.error?.nonfinite) return "NaN or Inf";
  if (metric === "kl") return measured(point.kl, point.kl_precision);
  if (point.error?.identical) return "identical";
  return measured(errorOf(point, metric), point.error?.precision, "rel_l2");
}

export function historyFigure(points, metric, stories) {
  // A log axis has no place for zero or NaN, so they get a labelled line below and above the rest.
  const finite = points.map((point) => errorOf(point, metric)).filter((value) => value > 0);
  const low = Math.floor(Math.log10(Math.min(...finite, 1)));
  const high = Math.max(Math.ceil(Math.log10(Math.max(...finite, 10 ** low))), low + 1);
  const margin = Math.max((high - low) / 8, 0.3);
  const [zero, broken] = [10 ** (low - margin), 10 ** (high + margin)];
  const y = points.map((point) => {
    if (point.error?.nonfinite) return broken;
    const value = errorOf(point, metric);
    return point.run.is_baseline || value === 0 ? zero : (value ?? null);
  });
  const every = Math.ceil((high - low) / 7);
  const decades = Array.from(
    { length: Math.floor((high - low) / every) + 1 },
    (_, i) => low + i * every,
  );
  const places = points.map((_, index) => index);

  function markers(name, keep, marker) {
    const x = places.filter((index) => keep(points[index].run));
    const text = x.map(
      (i) =>
        `<b>${plain(points[i].run.name)}</b><br>${plain(runDetails(points[i].run))}` +
        `<br>${name}<br>${reading(points[i], metric)}`,
    );
    const style = { size: 11, line: { color: color("surface"), width: 1 }, ...marker };
    return {
      name,
      x,
      y: x.map((index) => y[index]),
      text,
      mode: "markers",
      hoverinfo: "text",
      marker: style,
    };
  }
  const starts = places.filter((i) => stories.some(({ first }) => first.id === points[i].run.id));
  function line(series) {
    const x = places.filter((i) => points[i].series === series || points[i].run.is_baseline);
    const style = { color: color("series-faint"), width: 1.5 };
    return {
      x,
      y: x.map((i) => y[i]),
      mode: "lines",
      hoverinfo: "skip",
      showlegend: false,
      line: style,
    };
  }
  return {
    traces: [
      ...[...new Set(points.map((point) => point.series))].map(line),
      markers("Baseline", (run) => run.is_baseline, {
        color: color("accent"),
        symbol: "star",
        size: 14,
      }),
      ...Object.entries(VERDICTS).map(([verdict, { label, tone }]) =>
        markers(label, (run) => run.standing === verdict, {
          color: color(tone),
          symbol: SYMBOLS[verdict],
        }),
      ),
    ],
    layout: {
      xaxis: axis({
        tickvals: places,
        ticktext: points.map(({ run }) => plain(shorten(run.name, 20))),
        range: [-0.5, points.length - 0.5],
        showgrid: false,
      }),
      yaxis: axis({
        type: "log",
        title: metric === "kl" ? "mean KL" : "relative L2",
        range: [low - margin * 1.5, high + margin * 1.5],
        tickvals: [zero, ...decades.map((decade) => 10 ** decade), broken],
        ticktext: [
          "0",
          ...decades.map((decade) =>
            measured(10 ** decade, "exact", metric === "kl" ? metric : "rel_l2"),
          ),
          "NaN",
        ],
      }),
      shapes: starts.map((start) => ({
        type: "line",
        yref: "paper",
        x0: start - 0.5,
        x1: start - 0.5,
        y0: 0,
        y1: 1,
        line: { color: color("bad"), width: 1, dash: "dash" },
      })),
      showlegend: true,
      uirevision: location.search,
    },
  };
}
