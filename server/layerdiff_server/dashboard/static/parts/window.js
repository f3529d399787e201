// The control for the window of time. The server turns an age into a time as the page loads.
import * as address from "lib/address.js";
import { el } from "lib/dom.js";
import { during } from "lib/format.js";

const AGES = [
  [null, "All time"],
  ["5min", "The last 5 minutes"],
  ["1h", "The last hour"],
  ["1d", "The last 24 hours"],
];
// These count tokens or rows within one window.
const RESET = { x: null, y: null, offset: null };

export const windowQuery = () => address.pick("since", "until");

/** The server reads a time with no zone as UTC. */
function timeOf(end) {
  const text = address.get(end);
  const hasNoZone = /[T ]\d\d:[\d:.]+$/.test(text);
  const time = /^[\d.]+$/.test(text)
    ? 1000 * Number(text)
    : Date.parse(text + (hasNoZone ? "Z" : ""));
  return text && !Number.isNaN(time) ? time : null;
}

export function windowControl() {
  const go = (since, until) => location.assign(address.changed({ since, until, ...RESET }));
  const [since, until] = [timeInput("since"), timeInput("until")];
  const typed = ({ value }) => (value ? new Date(value).toISOString().replace(".000", "") : null);
  function onsubmit(event) {
    event.preventDefault();
    const isBackwards = since.value && until.value && since.value > until.value;
    until.setCustomValidity(isBackwards ? "The end must come after the start." : "");
    if (until.reportValidity()) go(typed(since), typed(until));
  }
  return el(
    "details.menu",
    el("summary.button", `Time: ${during(timeOf("since"), timeOf("until")) || "all"}`),
    el(
      ".menu-items",
      AGES.map(([age, text]) => el("button.quiet", { onclick: () => go(age, null) }, text)),
      el(
        "form.window",
        { onsubmit, novalidate: true },
        el("label", "From", since),
        el("label", "Until", until),
        el("button", "Apply"),
      ),
    ),
  );
}

function timeInput(end) {
  const time = timeOf(end);
  const local = time && new Date(time - new Date(time).getTimezoneOffset() * 60_000);
  return el("input", { type: "datetime-local", step: 1, value: local?.toISOString().slice(0, 19) });
}
