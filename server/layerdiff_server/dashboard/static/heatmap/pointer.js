// Mouse and keyboard on a heatmap: point, open, and zoom by dragging or with + and -.

import { cellBox } from "heatmap/labels.js";
import { el } from "lib/dom.js";
import { shortcut } from "lib/keys.js";

const DRAG_PIXELS = 6;
const DOUBLE_CLICK = 250;
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const clamp = (value, count) => Math.min(Math.max(value, 0), count - 1);

/** `shown()` gives the current `{ heatmap, size }`. */
export function createPointer(shown, { onPoint, onLeave, onOpen, onZoom }) {
  const cursor = el(".cursor", { hidden: true });
  const brush = el(".brush", { hidden: true });
  const node = el(
    ".pointer",
    { tabindex: 0, role: "application", "aria-label": "Heatmap. Arrow keys move, Enter opens." },
    cursor,
    brush,
  );
  let current = null;
  let pressed = null;
  let opening;

  const counts = () =>
    [shown().heatmap.rows, shown().heatmap.columns].map((a) => a.headings.length);

  function within(row, column) {
    const [rows, columns] = counts();
    return { row: clamp(row, rows), column: clamp(column, columns) };
  }

  function cellAt({ clientX, clientY }) {
    const { left, top } = node.getBoundingClientRect();
    const { cellWidth, cellHeight } = shown().size;
    return within(
      Math.floor((clientY - top) / cellHeight),
      Math.floor((clientX - left) / cellWidth),
    );
  }

  function point(cell, event, scroll = !event) {
    current = cell;
    Object.assign(cursor.style, cellBox(cell, shown().size));
    cursor.hidden = false;
    if (scroll) cursor.scrollIntoView({ block: "nearest" });
    const box = cursor.getBoundingClientRect();
    onPoint(cell, event?.clientX ?? box.right, event?.clientY ?? box.bottom);
  }

  function leave() {
    cursor.hidden = true;
    onLeave();
  }

  /** The bins under a drag. A drag along one axis leaves the other whole. */
  function dragged(event) {
    const [from, to] = [pressed.cell, cellAt(event)];
    const range = (a, b, moved) =>
      Math.abs(moved) < DRAG_PIXELS ? null : [Math.min(a, b), Math.max(a, b) + 1];
    const rows = range(from.row, to.row, event.clientY - pressed.y);
    const columns = range(from.column, to.column, event.clientX - pressed.x);
    if (!rows && !columns) return null;
    return { rows: rows ?? [0, counts()[0]], columns: columns ?? [0, counts()[1]] };
  }

  function zoomBy(factor) {
    const { edges, count } = shown().heatmap.columns;
    const centre = edges[within(0, current?.column ?? edges.length >> 1).column];
    const length = Math.min(Math.ceil((edges.at(-1) - edges[0]) * factor), count);
    const start = clamp(centre - (length >> 1), count - length + 1);
    current = null;
    onZoom({ x: [start, start + length] });
  }

  node.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    node.setPointerCapture(event.pointerId);
    pressed = { cell: cellAt(event), x: event.clientX, y: event.clientY };
  });
  node.addEventListener("pointermove", (event) => {
    const area = pressed && dragged(event);
    brush.hidden = !area;
    if (!area) return point(cellAt(event), event);
    const [[row, bottom], [column, right]] = [area.rows, area.columns];
    Object.assign(
      brush.style,
      cellBox({ row, column }, shown().size, bottom - row, right - column),
    );
    leave();
  });
  node.addEventListener("pointerup", (event) => {
    if (!pressed) return;
    const [area, { cell }] = [dragged(event), pressed];
    const { rows, columns } = shown().heatmap;
    pressed = null;
    brush.hidden = true;
    clearTimeout(opening);
    if (!area) opening = setTimeout(onOpen, DOUBLE_CLICK, cell);
    else
      onZoom({
        y: area.rows.map((i) => rows.edges[i]),
        x: area.columns.map((i) => columns.edges[i]),
      });
  });
  node.addEventListener("dblclick", () => {
    clearTimeout(opening);
    onZoom({ x: null, y: null });
  });
  node.addEventListener("pointerleave", leave);
  node.addEventListener("blur", leave);
  node.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const move = MOVES[event.key];
    const stride = event.shiftKey ? 10 : 1;
    if (move && !current) point(within(shown().heatmap.marks[0]?.row ?? 0, 0));
    else if (move) point(within(current.row + move[0] * stride, current.column + move[1] * stride));
    else if (event.key === "Enter" && current) onOpen(within(current.row, current.column));
    else if (event.key === "+" || event.key === "=") zoomBy(0.5);
    else if (event.key === "-") zoomBy(2);
    else if (event.key === "Escape") leave();
    else return;
    event.preventDefault();
  });

  shortcut("g", "Go to the heatmap", () => node.focus());
  shortcut("← ↑ → ↓", "Move in the heatmap; with Shift, by ten");
  shortcut("Enter", "Open the cell");
  shortcut("+ -", "Zoom the heatmap in and out");
  shortcut("0", "Reset the zoom", () => onZoom({ x: null, y: null }));
  return {
    node,
    leave,
    stay: () => (current && !cursor.hidden ? point(current, null, false) : leave()),
    focusOn({ row, column }) {
      node.focus({ preventScroll: true });
      point(within(row, column ?? 0));
    },
  };
}
