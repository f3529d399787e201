// Keyboard shortcuts, and the dialog that lists them.
import { el } from "lib/dom.js";

const shortcuts = new Map();

/** With no action, the key is only listed: its control handles it while focused. */
export function shortcut(key, description, action) {
  shortcuts.set(key, { description, action });
}

addEventListener("keydown", (event) => {
  const action = shortcuts.get(event.key)?.action;
  const typing = document.activeElement.matches("input:not([type=checkbox]), select, textarea");
  if (!action || typing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (document.querySelector("dialog[open]")) return;
  event.preventDefault();
  action();
});

export function showShortcuts() {
  const dialog = el(
    "dialog",
    { "aria-label": "Keyboard shortcuts", onclose: () => dialog.remove() },
    el("h2", "Keyboard"),
    el(
      "dl.facts",
      [...shortcuts].map(([key, { description }]) => [
        el("dt", el("kbd", key)),
        el("dd", description),
      ]),
    ),
    el("form.actions", { method: "dialog" }, el("button", "Close")),
  );
  document.body.append(dialog);
  dialog.showModal();
}
