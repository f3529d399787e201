// A module's error and both runs' statistics along the tokens, and the chosen token's numbers.
import { COMPARED_STATES, STATE } from "heatmap/cells.js";
import { tokenFilters } from "heatmap/toolbar.js";
import { TOKEN_FILTERS } from "heatmap/view.js";
import * as address from "lib/address.js";
import { latestOnly } from "lib/api.js";
import { el, fill } from "lib/dom.js";
import * as format from "lib/format.js";
import { draw } from "lib/plot.js";
import { errorFigure, normFigure, rangeFigure } from "pages/module/figures.js";
import { card, facts } from "parts/cards.js";
import { errorSlot } from "parts/notices.js";
import { table } from "parts/table.js";

const POINTS = 500;

export function createSeries(load) {
  const [error, norm, range] = [el(".chart"), el(".chart"), el(".chart")];
  const [filters, note, token] = [el(".group"), el("span.aside"), el(".slot")];
  const errors = errorSlot();
  const charts = el(
    ".slot",
    errors.node,
    card(["Error by position", filters, note], error),
    el(".halves", card("Row norm", norm), card("Smallest and largest value", range)),
  );
  const loadLatest = latestOnly(() =>
    load({ ...address.pick("at", ...TOKEN_FILTERS), x: address.get("span"), width: POINTS }),
  );
  let context;

  async function refresh() {
    const series = await loadLatest();
    if (!series) return;
    const { layer, facets } = context;
    const at = chosenPlace(series);
    const binned = series.edges.at(-1) - series.edges[0] > series.tokens.length;
    const onClick = ({ x }) => address.set({ at: series.tokens[x].index }, { replace: true });
    const onZoom = (range) => address.set({ span: range && spanOf(series.edges, range) });
    const reset = el("button.small", { onclick: () => onZoom(null) }, "Reset zoom");
    fill(filters, tokenFilters(facets, { span: null }), address.has("span") && reset);
    fill(
      note,
      binned ? "each point is the worst token of a stretch" : "click a token for its numbers",
    );
    fill(token, at >= 0 && tokenCard(series, at, layer));
    await draw(error, () => errorFigure(series, at, layer), { onClick, onZoom });
    await draw(norm, () => normFigure(series, at), { onClick, onZoom });
    await draw(range, () => rangeFigure(series, at), { onClick, onZoom });
  }

  address.watch(
    ["at", "span", ...TOKEN_FILTERS],
    () => context && refresh().then(() => errors.show(null), errors.show),
  );
  return {
    charts,
    token,
    show(layer, facets) {
      context = { layer, facets };
      return refresh();
    },
  };
}

function spanOf(edges, [left, right]) {
  const edge = (place) => edges[Math.min(Math.max(Math.ceil(place), 0), edges.length - 1)];
  return `${edge(left)}-${edge(right)}`;
}

/** The token in the address, or else the worst. */
function chosenPlace({ tokens, state, rel_l2 }) {
  const chosen = tokens.findIndex(({ index }) => String(index) === address.get("at"));
  if (chosen >= 0 || !tokens.length) return chosen;
  const worse = (a, b) => (state[a] - state[b] || rel_l2[a] - rel_l2[b]) > 0;
  return tokens.reduce((worst, _, place) => (worse(place, worst) ? place : worst), 0);
}

function tokenCard(series, at, layer) {
  const { text, position, step, phase, request, rank, index } = series.tokens[at];
  const state = series.state[at];
  const value = (name) => series[name][at];
  const both = (label, name) => [label, value(`baseline_${name}`), value(`candidate_${name}`)];
  const side = (title, place) => ({
    title,
    numeric: true,
    cell: (row) => format.number(row[place], 5),
  });
  return card(
    [
      String(index) === address.get("at") ? "Chosen token" : "Worst token",
      text !== "" && el("bdi.token", format.token(text)),
    ],
    facts([
      ["Position", `${position} · step ${step} · ${phase}`],
      request && ["Request", el("bdi", request)],
      rank > 0 && ["Rank", String(rank)],
      state !== STATE.MEASURED && ["State", COMPARED_STATES[state]],
      state !== STATE.NONFINITE && [
        "Relative L2",
        format.measured(value("rel_l2"), layer?.precision.rel_l2, "rel_l2"),
      ],
      state !== STATE.NONFINITE && [
        "Added here",
        format.measured(value("added"), "estimate", "rel_l2"),
      ],
      state !== STATE.NONFINITE && [
        "Max absolute error",
        format.measured(value("max_abs_lower"), "bound"),
      ],
    ]),
    table(
      [
        { title: "", class: "muted", cell: (row) => row[0] },
        side("Baseline", 1),
        side("Candidate", 2),
      ],
      [both("Norm", "norm"), both("Min", "min"), both("Max", "max")],
    ),
    state === STATE.NONFINITE && el("p.muted", "These cover the finite values only."),
  );
}
