// Controls that are bound to a parameter of the address. `options` are [value, label] pairs,
// and the first is the default, which the address leaves out.
import * as address from "lib/address.js";
import { debounce, el } from "lib/dom.js";
import { shortcut } from "lib/keys.js";

function choose(name, options, value, also) {
  address.set({ [name]: value === options[0][0] ? null : value, ...also });
}

export function cycle(name, options, also) {
  const index = options.findIndex(([value]) => value === address.get(name, options[0][0]));
  choose(name, options, options[(index + 1) % options.length][0], also);
}

export function segmented(name, label, options, also) {
  const current = address.get(name, options[0][0]);
  return el(
    ".segmented",
    { role: "group", "aria-label": label },
    options.map(([value, text, title]) =>
      el(
        "button",
        {
          title,
          "data-key": `${name}:${value}`,
          "aria-pressed": String(value === current),
          onclick: () => choose(name, options, value, also),
        },
        text,
      ),
    ),
  );
}

export function select(name, label, options, also) {
  const current = address.get(name, options[0][0]);
  const listed = options.some(([value]) => value === current);
  return el(
    "select",
    {
      "aria-label": label,
      "data-key": name,
      onchange: ({ target }) => choose(name, options, target.value, also),
    },
    [...options, ...(listed ? [] : [[current, current]])].map(([value, text]) =>
      el("option", { value, selected: value === current }, text),
    ),
  );
}

/** Build it once: it follows the address by itself, so typing is never interrupted. */
export function search(name, label, { also = {}, title = null } = {}) {
  const apply = () => address.set({ [name]: input.value || null, ...also }, { replace: true });
  const input = el("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    title,
    maxlength: 200,
    spellcheck: "false",
    value: address.get(name),
    oninput: debounce(apply, 200),
  });
  address.watch([name], () => (input.value = address.get(name)));
  shortcut("/", label, () => input.focus());
  return input;
}

/** A menu that adds to a repeated parameter, and a chip that removes each chosen value. */
export function multiple(name, label, options, also) {
  const chosen = address.all(name);
  const change = (values) => address.set({ [name]: values, ...also });
  const left = options.filter(([value]) => !chosen.includes(value));
  const labels = new Map(options);
  return [
    left.length > 0 &&
      el(
        "select",
        {
          "aria-label": label,
          "data-key": name,
          onchange: ({ target }) => change([...chosen, target.value]),
        },
        el("option", { value: "" }, `${label}…`),
        left.map(([value, text]) => el("option", { value }, text)),
      ),
    chosen.map((value) =>
      el(
        "button.chip",
        { title: "Remove", onclick: () => change(chosen.filter((other) => other !== value)) },
        el("bdi", labels.get(value) ?? value),
        " ×",
      ),
    ),
  ];
}
