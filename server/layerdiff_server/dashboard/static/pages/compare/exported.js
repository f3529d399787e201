// The comparison page as an exported file, with its data inside it.
import * as address from "lib/address.js";
import { el } from "lib/dom.js";
import { createBoard, pairTitle, title } from "pages/compare/board.js";
import { regroup } from "pages/compare/regroup.js";
import { badge } from "parts/badges.js";
import { frame, setTitle } from "parts/frame.js";
import { withShownGrades } from "parts/grades.js";

const saved = JSON.parse(document.getElementById("saved").textContent);
const { report, heatmaps, view, filters, has_times } = saved;
const name = (run) => run && el("bdi", run.name);

const classes = new Map(report.layers.map((layer) => [layer.module, layer.cls]));

async function load({ width, height }) {
  const [view, x, y] = [address.get("view", "tokens"), address.get("x"), address.get("y")];
  const measure = `${address.get("error", "total")}/${address.get("metric", "rel_l2")}`;
  const source = heatmaps[`${view}@${x}/${measure}`] ?? heatmaps[`${view}/${measure}`];
  const rows = { modules: address.get("modules"), fold: address.get("fold", "auto") };
  return regroup(source, classes, {
    ...rows,
    flip: address.all("flip"),
    view,
    x,
    y,
    width,
    height,
  });
}

address.set(view, { replace: true });
const board = createBoard(report, { load });
setTitle(title(report));
frame(null, { exported: true }).append(
  el(
    "header.page-head",
    pairTitle(report, name),
    Object.entries(filters).map(([key, value]) => badge(`${key}: ${value}`)),
  ),
  board.node,
);
const facets = { requests: [], phases: [], ranks: [], contexts: [], has_times };
board.show({ ...saved, report: withShownGrades(saved), facets });
