// Following a comparison while it is computed, and while its runs grow.
import { TOKEN_FILTERS } from "heatmap/view.js";
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import { IDLE, LIVE, poll, WORKING } from "lib/poll.js";
import { withShownGrades } from "parts/grades.js";
import { errorSlot, progress } from "parts/notices.js";

export const pair = () =>
  address.pick("report", "baseline", "candidate", "noise", "options", "since", "until");
/** What the reader chose to see, which links between the pages of one comparison keep. */
export const KEPT = ["metric", "error", "view", "fold", "flip", "modules", ...TOKEN_FILTERS];
/** The Module page has a zoom of its own, so it carries the heatmap's under other names. */
export const CARRIED = { x: "map_x", y: "map_y" };

/**
 * `onResult(view)` is called with each new result, and `onState(view)` with every answer.
 * Gives the node that shows progress and errors.
 */
export function followComparison({ onResult, onState = null }) {
  const errors = errorSlot();
  const status = el(".slot", progress("Loading"));
  let stamp = null;

  async function step() {
    const view = await api.get("views/comparison", { ...pair(), stamp });
    const { state, progress: fraction, error } = view.job ?? { state: "done" };
    if (state === "failed") throw new api.ApiError(`The comparison failed. ${error}`, 422);
    const working = state !== "done";
    // A live run is always a little behind; a bar that came and went would shake the page.
    const quiet = !working || (view.live && view.stamp);
    const label = view.stamp ? "Updating: the result below is not final" : "Comparing";
    fill(status, !quiet && progress(label, fraction));
    onState?.(view);
    if (view.report) {
      stamp = view.stamp;
      await onResult({ ...view, report: withShownGrades(view) });
    }
    return !quiet ? WORKING : view.live ? LIVE : IDLE;
  }

  poll(step, (error) => {
    if (error) fill(status);
    errors.show(error);
  });
  return el(".slot", errors.node, status);
}
