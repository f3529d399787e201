// The comparison page as an exported file, with its data inside it.
import * as address from "../../lib/address.js";
import { el } from "../../lib/dom.js";
import { badge } from "../../parts/badges.js";
import { frame, setTitle } from "../../parts/frame.js";
import { createBoard, pairTitle, title } from "./board.js";
import { regroup } from "./regroup.js";

const { report, heatmaps, view, filters } = JSON.parse(document.getElementById("saved").textContent);
const name = (run) => run && el("bdi", run.name);

async function load(query) {
  const value = (key, fallback) => query[key]?.[0] ?? fallback;
  const key = [value("view", "tokens"), value("error", "total"), value("metric", "rel_l2")];
  return regroup(heatmaps[key.join("/")] ?? heatmaps["tokens/total/rel_l2"], {
    modules: value("modules", ""),
    classes: new Map(report.layers.map((layer) => [layer.module, layer.cls])),
    fold: value("fold", "auto"),
    flip: query.flip ?? [],
    x: value("x"),
    y: value("y"),
    height: query.height,
  });
}

address.set(view, { replace: true });
const board = createBoard({ load });
setTitle(title(report));
frame(null, { exported: true }).append(
  el(
    "header.page-head",
    pairTitle(report, name),
    Object.entries(filters).map(([key, value]) => badge(`${key}: ${value}`)),
  ),
  board.node,
);
board.show({ report });
