// Filters, folds and zooms a saved heatmap, for an exported file. It follows the server's
// grid/folding.py and grid/axes.py, and tests/dashboard/test_export.py compares the two.
import { decode, STATE } from "heatmap/cells.js";
import { moduleFilter } from "pages/compare/rules.js";

const FEW_MODULES = 48;
const FEW_BLOCKS = 2;

/** `saved` has a row for each module. `classes` maps each module to its class. */
export function regroup(saved, classes, query) {
  const source = decode(saved);
  const chooses = moduleFilter(query.modules);
  const chosen = source.rows.headings.flatMap(({ label }, row) => {
    const [, block = label, type = ""] = label.match(/^((?:[^.]*\.)*?\d+)(?:\.(.*))?$/s) ?? [];
    return chooses(label, classes.get(label) ?? "") ? { label, row, block, type } : [];
  });
  const byType = query.view === "types";
  const lines = byType ? grouped(chosen, "block") : foldLines(chosen, source.marks, query);
  const rows = lineAxis(byType ? "block" : "module", lines, query.y, query.height);
  const columns = byType
    ? lineAxis("module type", typeLines(chosen), query.x, query.width)
    : cropped(source.columns, query.x);
  const width = source.columns.headings.length;
  const cells = rows.members.flatMap((members) =>
    columns.members.map((column) =>
      byType
        ? members.filter((row) => column.includes(row))
        : members.map((row) => row * width + column),
    ),
  );
  const marks = source.marks.map(({ module, row }) => {
    const place = (axis) => axis.members.findIndex((members) => members.includes(row));
    return { module, row: place(rows), column: byType ? place(columns) : null };
  });
  return {
    ...source,
    ...worstCells(source, cells),
    rows,
    columns,
    kl: source.kl && !byType ? columns.members.map((column) => source.kl[column]) : null,
    marks: marks.filter(({ row, column }) => row >= 0 && column >= 0),
  };
}

function grouped(chosen, key) {
  const lines = new Map(chosen.map((each) => [each[key], { label: each[key], members: [] }]));
  for (const each of chosen) lines.get(each[key]).members.push(each.row);
  return [...lines.values()];
}

const typeLines = (chosen) =>
  grouped(chosen, "type")
    .sort((a, b) => Number(!a.label) - Number(!b.label))
    .map((line) => ({ ...line, label: line.label || "(itself)" }));

function foldLines(chosen, marks, { fold, flip }) {
  const blocks = new Map(grouped(chosen, "block").map(({ label, members }) => [label, members]));
  const blockOf = ({ module }) =>
    [...blocks.keys()].find((block) => `${module}.`.startsWith(`${block}.`) && isLarge(block));
  const isLarge = (block) => blocks.get(block).length > 1;
  const marked = [...new Set(marks.map(blockOf).filter(Boolean))].slice(0, FEW_BLOCKS);
  const startsOpen = (block) =>
    fold === "auto" ? chosen.length <= FEW_MODULES || marked.includes(block) : fold === "none";
  return chosen.flatMap(({ label, row, block }) => {
    if (!isLarge(block)) return { label, members: [row] };
    if (startsOpen(block) !== flip.includes(block)) return { label, members: [row], block };
    const members = blocks.get(block);
    return members[0] === row ? { label: block, members, block, folded: true } : [];
  });
}

/** A window that lies outside the axis, as after a change of filter, shows all of it. */
function zoomWindow(range, count) {
  const [start, stop] = range ? range.split("-").map(Number) : [0, count];
  return start < Math.min(stop, count) ? [start, Math.min(stop, count)] : [0, count];
}

function lineAxis(title, lines, range, limit) {
  const [start, stop] = zoomWindow(range, lines.length);
  const count = Math.min(stop - start, limit);
  const edge = (_, bin) => start + Math.floor((bin * (stop - start)) / (count || 1));
  const edges = Array.from({ length: count + 1 }, edge);
  const bins = edges.slice(1).map((end, bin) => lines.slice(edges[bin], end));
  const members = bins.map((bin) => bin.flatMap((line) => line.members));
  const headings = bins.map((bin, index) => ({
    ...bin[0],
    last: bin.length > 1 ? bin.at(-1).label : null,
    size: members[index].length,
  }));
  return { title, headings, edges, count: lines.length, members };
}

/** The saved columns that overlap the window. They cannot be split further. */
function cropped({ title, headings, edges, count }, range) {
  const [start, stop] = zoomWindow(range, count);
  const members = [...headings.keys()].filter((n) => edges[n + 1] > start && edges[n] < stop);
  const kept = edges.slice(members[0], members.at(-1) + 2);
  return { title, headings: members.map((n) => headings[n]), edges: kept, count, members };
}

function worstCells({ states, levels, values, unit }, cells) {
  const direction = unit === " dB" ? -1 : 1;
  const worse = (a, b) => {
    if (states[a] !== states[b] || states[a] !== STATE.MEASURED) return states[a] > states[b];
    return Number.isNaN(values[b]) || direction * values[a] > direction * values[b];
  };
  // An empty bin gives undefined, which the arrays store as "not compared" and NaN.
  const worst = cells.map((bin) => bin.reduce((a, b) => (worse(b, a) ? b : a), bin[0]));
  return {
    states: Uint8Array.from(worst, (cell) => states[cell]),
    levels: Uint8Array.from(worst, (cell) => levels[cell]),
    values: Float32Array.from(worst, (cell) => values[cell]),
  };
}
