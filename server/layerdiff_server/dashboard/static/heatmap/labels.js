// The row labels beside a heatmap, which fold and unfold its blocks, and the culprits' outlines.

import { span } from "heatmap/cells.js";
import { LABEL_HEIGHT } from "heatmap/figure.js";
import { el } from "lib/dom.js";
import { moduleName, number } from "lib/format.js";

export function rowLabels(heatmap, size, onFold) {
  const { headings } = heatmap.rows;
  const marks = new Map(heatmap.marks.toReversed().map((mark) => [mark.row, mark.module]));
  const thinned = size.cellHeight < LABEL_HEIGHT;
  const height = Math.max(size.cellHeight, LABEL_HEIGHT);
  const starts = (row) =>
    headings[row].block == null || headings[row].block !== headings[row - 1]?.block;

  // Where they do not all fit, there are the culprits, then the tops of blocks.
  const shown = [];
  const rows = headings.map((_, row) => row);
  for (const row of thinned ? [...marks.keys(), ...rows.filter(starts)] : rows) {
    const clear = (other) => Math.abs(other - row) * size.cellHeight >= LABEL_HEIGHT;
    if (!thinned || shown.every(clear)) shown.push(row);
  }

  const labels = shown
    .sort((a, b) => a - b)
    .map((row) => {
      const heading = headings[row];
      const { block, folded } = heading;
      const name = thinned && !folded ? (marks.get(row) ?? block ?? heading.label) : heading.label;
      const inside = block != null && name.startsWith(`${block}.`);
      return el(
        block != null && onFold ? "button.row-label" : ".row-label",
        {
          class: marks.has(row) && "culprit",
          title: span(heading, moduleName),
          style: { top: `${(row + 0.5) * size.cellHeight - height / 2}px`, height: `${height}px` },
          ...(block != null && {
            onclick: () => onFold?.(block),
            "aria-expanded": String(!folded),
            "data-key": starts(row) && `block:${block}`,
            tabindex: starts(row) ? null : -1,
          }),
        },
        el("span.chevron", block != null && starts(row) && (folded ? "▸" : "▾")),
        inside && el("span.prefix", `${block}.`),
        el("span.name", inside ? name.slice(block.length + 1) : moduleName(name)),
      );
    });
  return [labels, heatmap.kl && klLabel(heatmap.kl, size)];
}

function klLabel(values, size) {
  const top = Math.max(...values.map((value) => value ?? 0));
  return el(
    ".kl-label",
    { style: { top: `${size.height + 16}px` } },
    el("strong", "Output KL by token"),
    el("span", `lower bound, peak ${number(top)}`),
  );
}

export function cellBox({ row, column }, size, rows = 1, columns = 1) {
  return {
    top: `${row * size.cellHeight}px`,
    height: `${rows * size.cellHeight}px`,
    left: column == null ? "0" : `${column * size.cellWidth}px`,
    width: column == null ? "100%" : `${columns * size.cellWidth}px`,
  };
}

export const outlines = (heatmap, size) =>
  heatmap.marks.map((mark) => el(".mark", { style: cellBox(mark, size) }));
