// The colour scale and the key to the states.
import { STATE } from "heatmap/cells.js";
import { el } from "lib/dom.js";
import { errorPercent, number, percent } from "lib/format.js";

const PRECISION = { exact: "exact", estimate: "estimate", bound: "bound" };

export function reading({ scale, unit }, value) {
  if (Number.isNaN(value)) return "–";
  if (unit === "relative") return errorPercent(value);
  return scale === "share" ? percent(value) : number(value) + unit;
}

export function legend(heatmap, stateNames, markName, isAdded) {
  const names = { ...stateNames };
  if (isAdded && STATE.ABSENT in names) names[STATE.ABSENT] += ", or handed NaN";
  const binned = [heatmap.rows, heatmap.columns].some(({ headings }) =>
    headings.some((heading) => heading.size > 1),
  );
  const grouped = binned || heatmap.columns.title === "module type";
  const notes = [
    PRECISION[heatmap.precision],
    heatmap.scale === "log" && "log scale",
    grouped && "worst of each cell",
  ];
  return [
    el(
      ".scale-title",
      el("strong", heatmap.label),
      el("span.muted", notes.filter(Boolean).join(" · ")),
    ),
    heatmap.ticks.length > 0 &&
      el(
        ".scale",
        heatmap.ticks.map(({ at, value }) =>
          el("span", { style: { left: `${at * 100}%` } }, reading(heatmap, value)),
        ),
      ),
    el(
      ".keys",
      Object.entries(names).map(([state, name]) =>
        el("span", el("i.swatch", { class: `state-${state}` }), name),
      ),
      heatmap.marks.length > 0 && el("span", el("i.swatch.marked"), markName),
    ),
  ];
}
