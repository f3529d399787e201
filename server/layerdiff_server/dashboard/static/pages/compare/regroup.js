// Filtering, folding and zooming a saved heatmap, which an exported file does with no server.
import { decode, STATE } from "../../heatmap/cells.js";
import { moduleFilter } from "./rules.js";

/** `saved` has a row for each module, and `saved.unfolded` lists the blocks that start open. */
export function regroup(saved, { modules, classes, fold, flip, x, y, height }) {
  const source = decode(saved);
  const isOpen = (block) =>
    (fold === "none" || (fold === "auto" && (modules !== "" || saved.unfolded.includes(block)))) !==
    flip.includes(block);

  const chooses = moduleFilter(modules);
  const lines = [];
  const folded = new Map();
  source.rows.headings.forEach((heading, row) => {
    const { label, block } = heading;
    if (!chooses(label, classes.get(label) ?? "")) return;
    if (block == null || isOpen(block)) return lines.push({ heading, members: [row] });
    if (!folded.has(block)) {
      folded.set(block, { heading: { label: block, block, folded: true }, members: [] });
      lines.push(folded.get(block));
    }
    folded.get(block).members.push(row);
  });

  const edges = binEdges(lines.length, y, height);
  const bins = edges.slice(1).map((stop, index) => lines.slice(edges[index], stop));
  const members = bins.map((bin) => bin.flatMap((line) => line.members));
  const headings = bins.map((bin, index) => ({
    ...bin[0].heading,
    last: bin.length > 1 ? bin.at(-1).heading.label : bin[0].heading.last,
    size: members[index].length,
  }));
  const columnEdges = binEdges(source.columns.headings.length, x, Infinity);
  const [left, right] = [columnEdges[0], columnEdges.at(-1)];
  return {
    ...source,
    ...worstCells(source, members, left, right),
    rows: { ...source.rows, headings, edges, count: lines.length },
    columns: {
      title: source.columns.title,
      headings: source.columns.headings.slice(left, right),
      edges: columnEdges,
      count: source.columns.headings.length,
    },
    kl: source.kl?.slice(left, right),
    marks: source.marks
      .map((mark) => ({
        module: mark.module,
        row: members.findIndex((rows) => rows.includes(mark.row)),
        column: mark.column == null ? null : mark.column - left,
      }))
      .filter(({ row, column }) => row >= 0 && column >= 0 && column < right - left),
  };
}

function binEdges(count, range, limit) {
  let [start, stop] = range ? range.split("-").map(Number) : [0, count];
  stop = Math.min(stop, count);
  if (!(start < stop)) [start, stop] = [0, count];
  const bins = Math.min(stop - start, limit);
  return Array.from(
    { length: bins + 1 },
    (_, i) => start + Math.floor((i * (stop - start)) / (bins || 1)),
  );
}

function worstCells({ columns, states, levels, values, unit }, members, left, right) {
  const direction = unit === " dB" ? -1 : 1;
  const worse = (a, b) => {
    if (states[a] !== states[b] || states[a] !== STATE.MEASURED) return states[a] > states[b];
    return Number.isNaN(values[b]) || direction * values[a] > direction * values[b];
  };
  const cells = members.flatMap((rows) =>
    Array.from({ length: right - left }, (_, column) =>
      rows
        .map((row) => row * columns.headings.length + left + column)
        .reduce((worst, cell) => (worse(cell, worst) ? cell : worst)),
    ),
  );
  return {
    states: Uint8Array.from(cells, (cell) => states[cell]),
    levels: Uint8Array.from(cells, (cell) => levels[cell]),
    values: Float32Array.from(cells, (cell) => values[cell]),
  };
}
