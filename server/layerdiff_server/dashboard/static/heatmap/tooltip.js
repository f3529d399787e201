// What a cell says when it is pointed at.

import { STATE, span } from "heatmap/cells.js";
import { reading } from "heatmap/legend.js";
import { el, fill } from "lib/dom.js";
import * as format from "lib/format.js";
import { facts } from "parts/cards.js";

const MARGIN = 14;

export function createTooltip() {
  const node = el(".tooltip", { role: "status", hidden: true });
  return {
    node,
    hide: () => (node.hidden = true),
    show(content, x, y) {
      fill(node, content).hidden = false;
      const { width, height } = node.getBoundingClientRect();
      const place = (at, extent, room) =>
        `${Math.max(at + MARGIN + extent > room ? at - MARGIN - extent : at + MARGIN, 0)}px`;
      node.style.left = place(x, width, innerWidth);
      node.style.top = place(y, height, innerHeight);
    },
  };
}

const tokenChip = (text) => text !== "" && el("bdi.token", format.token(text));

/** From the heatmap alone, so that it shows at once. */
export function describeBin(heatmap, { row, column }, stateNames) {
  const heading = heatmap.columns.headings[column];
  const cell = row * heatmap.columns.headings.length + column;
  const state = heatmap.states[cell];
  const value =
    format.sign(heatmap.precision, heatmap.metric) + reading(heatmap, heatmap.values[cell]);
  const kl = heatmap.kl?.[column];
  return [
    el("strong", span(heatmap.rows.headings[row], format.moduleName)),
    el("p", tokenChip(heading.text), `${heatmap.columns.title} ${span(heading)}`),
    state !== STATE.MEASURED && stateLine(state, stateNames),
    facts([
      state === STATE.MEASURED && [heatmap.label, value],
      kl != null && ["Output KL", format.measured(kl, "bound", "kl")],
    ]),
  ];
}

/** The worst module and token of the bin, with all of its numbers. */
export function describeCell(heatmap, { column }, detail, stateNames) {
  const { token, state } = detail;
  const kl = heatmap.kl?.[column];
  const place =
    token.position < 0
      ? [`step ${token.step}`]
      : [`position ${token.position}`, `step ${token.step}`, token.phase];
  if (token.time != null) place.push(format.clock(1000 * token.time));
  const context = Object.entries(token.context).map(([key, value]) => `${key}=${value}`);
  const origin = [token.request, token.rank > 0 && `rank ${token.rank}`, ...context].filter(
    Boolean,
  );
  const numbers = detail.readings.filter(({ value }) => value != null && state !== STATE.IDENTICAL);
  return [
    el("strong", format.moduleName(detail.module)),
    el("p", tokenChip(token.text), place.join(" · ")),
    origin.length > 0 && el("p.muted", format.shorten(origin.join(" · "), 160)),
    state !== STATE.MEASURED && stateLine(state, stateNames),
    facts([
      ...numbers.map((item) => [
        item.label,
        format.sign(item.precision, item.metric) + reading(item, item.value),
      ]),
      kl != null &&
        heatmap.columns.headings[column].size === 1 && [
          "Output KL",
          format.measured(kl, "bound", "kl"),
        ],
    ]),
    detail.among > 1 && el("p.muted", `The worst of ${format.count(detail.among)} here`),
  ];
}

const stateLine = (state, names) =>
  el("p", el("i.swatch", { class: `state-${state}` }), names[state]);
