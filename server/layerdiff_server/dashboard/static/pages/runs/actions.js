// Changing a run. Each change is confirmed in a dialog, which also shows why it failed.
import * as api from "lib/api.js";
import { el } from "lib/dom.js";
import { bytes, runDetails } from "lib/format.js";
import { errorSlot } from "parts/notices.js";

function confirm({ title, content, verb, danger = false, action }) {
  const errors = errorSlot();
  const submit = el(danger ? "button.danger" : "button.primary", verb);
  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      await action();
      dialog.close();
    } catch (error) {
      errors.show(error);
      submit.disabled = false;
    }
  }
  const cancel = el("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const dialog = el(
    "dialog",
    { "aria-label": verb, onclose: () => dialog.remove() },
    el(
      "form.stack",
      { onsubmit },
      el("h2", title),
      content,
      errors.node,
      el(".actions", cancel, submit),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}

export function setBaseline(run, onChange) {
  confirm({
    title: ["Make ", el("bdi", run.name), " the baseline?"],
    content: el("p.muted", "Every other run of the project is compared with it again."),
    verb: "Set baseline",
    action: () => api.request("PUT", "baseline", { body: { run: run.id } }).then(() => onChange()),
  });
}

export function editTags(run, onChange) {
  const before = run.tags.join(", ");
  const input = el("input", { type: "text", value: before, "aria-label": "Tags" });
  function typed() {
    // A tag may itself hold a comma, and must survive an edit of the others.
    const whole = run.tags.filter((tag) => tag.includes(",") && input.value.includes(tag));
    const rest = whole.reduce((text, tag) => text.replace(tag, ""), input.value);
    return [...new Set([...whole, ...rest.split(",").map((tag) => tag.trim())])].filter(Boolean);
  }
  confirm({
    title: ["Tags of ", el("bdi", run.name)],
    content: el("label.muted", "Separate them with commas.", input),
    verb: "Save",
    action: () =>
      api.request("PATCH", `runs/${run.id}`, { body: { tags: typed() } }).then(() => onChange()),
  });
}

export function deleteRun(run, onChange) {
  confirm({
    title: ["Delete ", el("bdi", run.name), "?"],
    content: [
      el("p", runDetails(run)),
      el("p.muted", `Its ${bytes(run.bytes)} of frames and its comparisons go for good.`),
    ],
    verb: "Delete",
    danger: true,
    action: () => api.request("DELETE", `runs/${run.id}`).then(() => onChange({ deleted: run.id })),
  });
}
