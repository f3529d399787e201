// Curves of several runs in one chart, and the menu that chooses those runs.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { number, shorten } from "lib/format.js";
import { axis, draw, lineMarkers, plain } from "lib/plot.js";
import { colors } from "lib/theme.js";
import { multiple } from "parts/controls.js";

/** It starts with the project's baseline chosen. */
export async function besideMenu(run) {
  const { items } = await api.get("runs", { limit: 200 });
  const baseline = items.find(({ id, is_baseline }) => is_baseline && id !== run);
  if (baseline && !address.has("beside")) address.set({ beside: baseline.id }, { replace: true });
  const others = items.filter(({ id }) => id !== run).map(({ id, name }) => [id, name]);
  return () => multiple("beside", "Compare with", others);
}

/** A curve is `{ run, x, y }`. With `xName`, each x is a place, and this gives its name. */
export function drawCurves(node, curves, { x, y, xName = null, sign = "", onClick = null }) {
  function figure() {
    const palette = colors("series");
    const traces = curves.map((curve, index) => ({
      x: curve.x,
      y: curve.y,
      name: plain(shorten(curve.run, 40)),
      hoverinfo: "text",
      line: { width: 1.5, color: palette[index % palette.length] },
      ...lineMarkers(curve.y, 80, 5),
      text: curve.x.map((place, i) =>
        [curve.run, xName?.(place) ?? `step ${place}`, sign + number(curve.y[i], 4)]
          .map(plain)
          .join("<br>"),
      ),
    }));
    const few = curves.every((curve) => curve.x.at(-1) - curve.x[0] < 8 || !curve.x.length);
    return {
      traces,
      layout: {
        xaxis: axis({ showgrid: false, ...(few && { dtick: 1 }), ...x }),
        yaxis: axis(y),
        showlegend: true,
        uirevision: location.search,
      },
    };
  }
  return draw(node, figure, { onClick });
}
