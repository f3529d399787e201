// Keeping a page current.
import { withdraw } from "lib/api.js";

export const WORKING = 300;
export const LIVE = 2000;
export const IDLE = 8000;
export const RETRY = 4000;

/** Whether asking again may help. */
export const isPassing = ({ status }) => status < 400 || status >= 500 || status === 429;

/** Run `step` again and again; it returns the pause before the next. Hidden tabs rest. */
export function poll(step, onError) {
  let timer;
  let turn = 0;
  let hasLoaded = false;
  async function run() {
    clearTimeout(timer);
    const mine = ++turn;
    let pause;
    try {
      pause = await step();
      hasLoaded = true;
      onError(null);
    } catch (error) {
      onError(error);
      // What the page shows has been deleted, so it must not stay on the screen.
      if (hasLoaded && error.status === 404)
        withdraw("Gone", `This has been deleted. ${error.message}`);
      if (error.status === undefined) throw error; // a fault of the page, which a retry repeats
      if (isPassing(error)) pause = RETRY;
    }
    if (mine !== turn || pause === undefined) return;
    timer = setTimeout(() => (document.hidden ? onceVisible(run) : run()), pause);
  }
  run();
  return run;
}

function onceVisible(action) {
  document.addEventListener("visibilitychange", action, { once: true });
}
