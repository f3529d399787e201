// Dots over NaN cells and stripes over all-zero ones, so that neither is told by hue alone.
// The swatches in css/heatmap.css look the same.
import { STATE } from "heatmap/cells.js";

const PERIOD = 4;
const INKS = {
  [STATE.NONFINITE]: { color: "rgb(255 255 255 / 55%)", width: 1.5, height: 1.5 },
  [STATE.ALL_ZERO]: { color: "rgb(0 0 0 / 35%)", width: PERIOD, height: 1 },
};

export function drawTextures(canvas, { states, columns }, size) {
  canvas.hidden = !states.some((state) => state in INKS);
  if (canvas.hidden) return;
  Object.assign(canvas, { width: size.width, height: size.height });
  const context = canvas.getContext("2d");
  const count = columns.headings.length;
  for (const [state, ink] of Object.entries(INKS)) {
    context.fillStyle = context.createPattern(tile(ink), "repeat");
    let start = states.indexOf(Number(state));
    while (start >= 0) {
      let stop = start + 1;
      while (stop % count && states[stop] === states[start]) stop++;
      const [x, y] = [
        (start % count) * size.cellWidth,
        Math.floor(start / count) * size.cellHeight,
      ];
      context.fillRect(x, y, (stop - start) * size.cellWidth, size.cellHeight);
      start = states.indexOf(Number(state), stop);
    }
  }
}

function tile({ color, width, height }) {
  const canvas = Object.assign(document.createElement("canvas"), { width: PERIOD, height: PERIOD });
  Object.assign(canvas.getContext("2d"), { fillStyle: color }).fillRect(0, 0, width, height);
  return canvas;
}
