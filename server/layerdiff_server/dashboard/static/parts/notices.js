// What a page says in place of data: errors, empty states and progress.
import { el, fill } from "lib/dom.js";

/** Messages from the server put commands in backticks. */
export function prose(text) {
  const pieces = text.split("`");
  if (pieces.length % 2 === 0) return text;
  return pieces.map((piece, index) => (index % 2 ? el("code", piece) : piece));
}

export const problem = (error) => el("p.notice.error", { role: "alert" }, prose(error.message));

export function empty(title, ...advice) {
  return el(
    ".empty",
    el("h3", title),
    advice.map((line) => (line.nodeType ? line : el("p", prose(line)))),
  );
}

export function progress(label, fraction) {
  return el(
    ".progress",
    { role: "status" },
    el("span", label),
    el("progress", { value: fraction || null, "aria-label": label }),
    fraction > 0 && el("span.muted", `${Math.floor(fraction * 100)}%`),
  );
}

/** A place for a page's current error. `show(null)` clears it. */
export function errorSlot() {
  const node = el(".slot");
  return { node, show: (error) => fill(node, error && problem(error)) };
}

export function snippet(text) {
  const code = el("code", text);
  async function copy({ target }) {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(text);
      target.textContent = "Copied";
    } catch {
      target.textContent = "Press Ctrl+C"; // the clipboard needs HTTPS or localhost
    }
  }
  return el(".snippet", el("pre", code), el("button.small", { onclick: copy }, "Copy"));
}
