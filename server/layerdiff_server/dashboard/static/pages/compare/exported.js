// The comparison page as an exported file, with its data inside it.
import { el } from "../../lib/dom.js";
import { frame, setTitle } from "../../parts/frame.js";
import { createBoard, pairTitle } from "./board.js";
import { regroup } from "./regroup.js";

const { report, heatmaps } = JSON.parse(document.getElementById("saved").textContent);
const name = (run) => run && el("bdi", run.name);

async function load(query) {
  const value = (key, fallback) => query[key]?.[0] ?? fallback;
  const key = [value("view", "tokens"), value("error", "total"), value("metric", "rel_l2")];
  return regroup(heatmaps[key.join("/")] ?? heatmaps["tokens/total/rel_l2"], {
    modules: value("modules", ""),
    fold: value("fold", "auto"),
    flip: query.flip ?? [],
    x: value("x"),
    y: value("y"),
    height: query.height,
  });
}

const board = createBoard({ load });
setTitle(`${report.candidate.name} against ${report.baseline.name}`);
frame(null, { exported: true }).append(
  el(
    "header.page-head",
    pairTitle(name(report.candidate), name(report.baseline), name(report.noise)),
  ),
  board.node,
);
board.show({ report });
