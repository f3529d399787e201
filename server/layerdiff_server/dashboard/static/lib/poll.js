// Keeping a page current.

export const WORKING = 300;
export const LIVE = 2000;
export const IDLE = 8000;
const RETRY = 4000;

/** Run `step` again and again; it returns the pause before the next. Hidden tabs rest. */
export function poll(step, onError) {
  let timer;
  let turn = 0;
  async function run() {
    clearTimeout(timer);
    const mine = ++turn;
    let pause;
    try {
      pause = await step();
      onError(null);
    } catch (error) {
      onError(error);
      if (error.status === undefined) throw error; // a fault of the page, which a retry repeats
      const permanent = error.status >= 400 && error.status < 500 && error.status !== 429;
      if (!permanent) pause = RETRY;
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
