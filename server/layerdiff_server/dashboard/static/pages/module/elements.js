// Errors element by element, where both runs kept the module's whole output.
import { STATE } from "heatmap/cells.js";
import { createHeatmap, TOKEN_FILTERS } from "heatmap/view.js";
import { el, fill } from "lib/dom.js";
import * as format from "lib/format.js";
import { axis, draw } from "lib/plot.js";
import { color } from "lib/theme.js";
import { card } from "parts/cards.js";
import { progress, prose, snippet } from "parts/notices.js";
import { table } from "parts/table.js";

const TITLE = "Error by token and channel";

export function createElements(module, load) {
  const node = el(".slot", card(TITLE, progress("Looking for whole tensors")));
  const [histogram, tally, worst] = [el(".chart"), el("span.aside"), el(".slot")];
  const heatmap = createHeatmap({
    parameters: ["x", "y", ...TOKEN_FILTERS],
    stateNames: { [STATE.IDENTICAL]: "Equal", [STATE.NONFINITE]: "NaN or Inf" },
    async load(query) {
      const view = await load(query);
      if (view.filtered_out) {
        for (const part of [tally, worst]) fill(part);
        histogram.hidden = true;
        return { values: "", levels: "", states: "" };
      }
      const { equal, nonfinite } = view.histogram;
      fill(
        tally,
        `${format.count(equal)} equal`,
        nonfinite > 0 && ` · ${format.count(nonfinite)} NaN or Inf`,
      );
      fill(
        worst,
        view.worst.length ? worstTable(view.worst) : el("p.muted", "All elements are equal."),
        nonfinite > 0 &&
          el(
            "p.muted",
            `The first of ${format.count(nonfinite)} NaN or Inf lead, in order of place. The largest finite errors follow.`,
          ),
      );
      histogram.hidden = !view.histogram.counts.some(Boolean);
      if (!histogram.hidden) draw(histogram, () => histogramFigure(view.histogram));
      return view.heatmap;
    },
  });
  heatmap.node.classList.add("narrow-labels");

  async function refresh() {
    if (!("prompts" in document.body.dataset)) return fill(node, notAllowed());
    if (!heatmap.node.isConnected) {
      if (!(await load({ width: 1, height: 1 }))) return fill(node, notKept(module));
      const beside = el(
        "aside",
        card(["Histogram", tally], histogram),
        card("Worst elements", worst),
      );
      fill(node, el(".columns.even", card(TITLE, heatmap.node), beside));
    }
    return heatmap.refresh();
  }
  return { node, refresh };
}

function notAllowed() {
  const words = "Whole tensors and the tokens' texts need a token with the scope `prompts`.";
  return card(TITLE, el("p.muted", prose(words)));
}

function notKept(module) {
  return card(
    TITLE,
    el("p.muted", "This needs the module's whole output on both sides. Record again with:"),
    snippet(`LAYERDIFF_FULL=${format.shellWord(module || "*")}`),
  );
}

function worstTable(elements) {
  const numeric = (title, key) => ({
    title,
    numeric: true,
    cell: (element) => String(element[key]),
  });
  const token = ({ position, text, request }) => [
    request && el("bdi.muted", `${format.shorten(request, 16)} · `),
    `${position} `,
    text && el("bdi.token", format.shorten(format.token(text), 10)),
  ];
  return table(
    [
      { title: "Token", class: "narrow", cell: token },
      numeric("Channel", "channel"),
      numeric("Baseline", "baseline"),
      numeric("Candidate", "candidate"),
      numeric("Error", "error"),
    ],
    elements,
  );
}

function histogramFigure({ edges, counts }) {
  const bounds = edges.map((edge) => 10 ** edge);
  return {
    traces: [
      {
        x: bounds,
        y: [...counts, counts.at(-1)],
        text: counts.map(
          (n, i) =>
            `${format.count(n)} from ${format.number(bounds[i])} to ${format.number(bounds[i + 1])}`,
        ),
        mode: "lines",
        fill: "tozeroy",
        hoverinfo: "text",
        line: { shape: "hv", width: 1, color: color("series-1") },
      },
    ],
    layout: {
      xaxis: axis({ type: "log", title: "absolute error" }),
      yaxis: axis({ title: "elements", rangemode: "tozero", exponentformat: "SI" }),
      uirevision: null,
    },
  };
}
