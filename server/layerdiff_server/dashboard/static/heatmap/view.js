// A heatmap that follows the address: it loads what the screen can show, and more on zoom.

import { decode, hasHoles } from "heatmap/cells.js";
import { figure, measure, screenHeight } from "heatmap/figure.js";
import { outlines, rowLabels } from "heatmap/labels.js";
import { legend } from "heatmap/legend.js";
import { createPointer } from "heatmap/pointer.js";
import { drawTextures } from "heatmap/textures.js";
import { createTooltip, describeBin, describeCell } from "heatmap/tooltip.js";
import * as address from "lib/address.js";
import { latestOnly } from "lib/api.js";
import { debounce, el, fill } from "lib/dom.js";
import { positionTitle } from "lib/format.js";
import { draw, loadPlotly } from "lib/plot.js";
import { isPassing, RETRY } from "lib/poll.js";
import { empty, problem } from "parts/notices.js";

export const TOKEN_FILTERS = ["request", "phase", "rank", "context"];
export const GRID_PARAMETERS = [
  ...["metric", "error", "view", "fold", "flip", "modules", "x", "y"],
  ...TOKEN_FILTERS,
];
const BIN_PIXELS = 3; // a lone bad bin must be wide enough to see

const binsOf = ({ rows, columns }) => JSON.stringify([rows.edges, columns.edges]);

/**
 * `load(query)` gives a heatmap, and `loadCell(query)` the worst cell of one of its bins.
 * `onOpen(cell)` follows a click. Call `refresh()` once the node is on the page.
 */
export function createHeatmap(options) {
  const { load, loadCell, onOpen, stateNames, markName, parameters } = options;
  const key = el(".legend");
  const labels = el(".row-labels");
  const backdrop = el(".backdrop");
  const plot = el(".plot");
  const textures = el("canvas.textures");
  const marks = el(".marks");
  const message = el(".slot");
  const tooltip = createTooltip();
  const pointer = createPointer(() => shown, { onPoint, onLeave, onOpen: open, onZoom });
  const stage = el(".stage", backdrop, plot, textures, marks, pointer.node);
  const body = el(".heatmap-body", labels, stage);
  const hint = el(".heatmap-hint");
  const node = el(".heatmap", key, message, body, hint, tooltip.node);
  const loadLatest = latestOnly(load);
  const names = parameters ?? GRID_PARAMETERS;
  let shown = null;
  let pointed = null;
  let loading = 0;
  let seekingMark = false;

  async function refresh() {
    if (!node.isConnected) return;
    const width = stage.clientWidth;
    const bins = (pixels) => Math.min(Math.max(Math.floor(pixels / BIN_PIXELS), 1), 2000);
    const query = { ...address.pick(...names), width: bins(width), height: bins(screenHeight()) };
    loading++;
    loadPlotly(); // it starts while the server bins the cells
    node.setAttribute("aria-busy", "true");
    try {
      const loaded = await loadLatest(query);
      if (!loaded) return;
      await show({ ...decode(loaded), metric: address.get("metric") }, query, width);
    } catch (error) {
      showInstead(problem(error));
      if (error.status === undefined) throw error;
      if (isPassing(error)) retry();
    } finally {
      if (!--loading) node.setAttribute("aria-busy", "false");
    }
  }

  const retry = debounce(refresh, RETRY);

  async function show(heatmap, query, width) {
    if (!heatmap.values.length) {
      const cleared = Object.fromEntries(names.map((name) => [name, null]));
      const clear = el("button", { onclick: () => address.set(cleared) }, "Clear the filters");
      return showInstead(empty("Nothing matches these filters", clear));
    }
    const size = measure(heatmap, width);
    const sameBins = shown && binsOf(shown.heatmap) === binsOf(heatmap);
    shown = { heatmap, size, query };
    fill(message);
    node.classList.remove("vacant");
    fill(key, legend(heatmap, stateNames, markName, address.get("error") === "added"));
    fill(labels, rowLabels(heatmap, size, flip));
    fill(marks, outlines(heatmap, size));
    marks.classList.toggle("thin", size.cellHeight < 6 && heatmap.marks[0]?.column == null);
    fill(hint, hints(heatmap));
    drawTextures(textures, heatmap, size);
    backdrop.hidden = !hasHoles(heatmap);
    for (const layer of [backdrop, pointer.node]) layer.style.height = `${size.height}px`;
    stage.style.height = `${size.height + size.below + size.bottom}px`;
    body.style.paddingTop = `${size.top}px`;
    plot.style.top = `${-size.top}px`;
    pointed = null; // its numbers may have changed
    if (seekingMark && heatmap.marks.length) pointer.focusOn(heatmap.marks[0]);
    else if (sameBins) pointer.stay();
    else pointer.leave();
    seekingMark = false;
    await draw(plot, () => figure(heatmap, size), { interactive: false });
  }

  function showInstead(content) {
    fill(message, content);
    node.classList.add("vacant");
  }

  function hints({ columns }) {
    const zoomed = address.has("x") || address.has("y");
    const hasRequests = columns.headings.some((heading) => heading.starts_group);
    const across = columns.title === "position" ? positionTitle(hasRequests) : columns.title;
    const reset = () => onZoom({ x: null, y: null });
    return [
      el("span", `Across: ${across}. Drag to zoom${onOpen ? ", click a cell to open it" : ""}.`),
      zoomed && el("button.small", { onclick: reset }, "Reset zoom"),
    ];
  }

  function flip(block) {
    const flipped = address.all("flip");
    const rest = flipped.filter((other) => other !== block);
    address.set({ flip: rest.length < flipped.length ? rest : [...rest, block], y: null });
  }

  function onZoom(windows) {
    const changes = Object.entries(windows).map(([name, range]) => {
      const { count } = shown?.heatmap[name === "x" ? "columns" : "rows"] ?? {};
      return [name, range && range[1] - range[0] < count ? range.join("-") : null];
    });
    address.set(Object.fromEntries(changes));
  }

  function onPoint(cell, x, y) {
    const same = pointed?.cell.row === cell.row && pointed.cell.column === cell.column;
    if (!same) {
      pointed = { cell, content: describeBin(shown.heatmap, cell, stateNames) };
      if (loadCell) enrich(pointed);
    }
    Object.assign(pointed, { x, y });
    tooltip.show(pointed.content, x, y);
  }

  const enrich = debounce(async (target) => {
    if (target !== pointed) return;
    // If this fails, the tooltip keeps the numbers that it has.
    const detail = await loadCell({ ...shown.query, ...target.cell }).catch(() => null);
    if (!detail || target !== pointed) return;
    target.content = describeCell(shown.heatmap, target.cell, detail, stateNames);
    tooltip.show(target.content, target.x, target.y);
  }, 90);

  function onLeave() {
    pointed = null;
    tooltip.hide();
  }

  async function open(cell) {
    if (!onOpen) return;
    try {
      const detail = await loadCell({ ...shown.query, ...cell });
      if (detail) onOpen(detail);
    } catch (error) {
      fill(message, problem(error));
    }
  }

  address.watch(names, refresh);
  const resized = () => shown && stage.clientWidth !== shown.size.width && refresh();
  new ResizeObserver(debounce(resized, 120)).observe(stage);

  function pointAtMark() {
    seekingMark = true; // a later refresh may overtake this one
    refresh();
  }

  return { node, refresh, pointAtMark };
}
