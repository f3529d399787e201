// Building elements. Strings only ever become text nodes, so users' names cannot be markup.

/** `el("a.button", { href, onclick }, "text", child)`. Null and false are left out. */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (name === "class") node.classList.add(value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

let openMenu = null;
const postponed = new Map();

function noteMenu({ target, key = "" }) {
  if (key === "Escape") closeMenu();
  else if (target.matches?.("select")) openMenu = target;
}

function closeMenu() {
  const waiting = [...postponed];
  openMenu = null;
  postponed.clear();
  for (const [node, children] of waiting) fill(node, children);
}

for (const type of ["pointerdown", "keydown"]) addEventListener(type, noteMenu, true);
// After a change, the menu's own handler renders again from the new address.
addEventListener("change", () => (openMenu = null), true);
addEventListener("change", closeMenu);
addEventListener("focusout", () =>
  setTimeout(() => document.activeElement !== openMenu && closeMenu()),
);

/** Replace a node's children. Open details stay open, and focus keeps its `data-key`. */
export function fill(node, ...children) {
  if (openMenu && node.contains(openMenu)) {
    postponed.set(node, children); // replacing a menu would close it under the reader's hand
    return node;
  }
  postponed.delete(node);
  const key =
    node.contains(document.activeElement) && document.activeElement.getAttribute("data-key");
  const open = [...node.querySelectorAll("details[open] > summary")].map((s) => s.textContent);
  node.replaceChildren(...present(children));
  for (const summary of open.length ? node.querySelectorAll("summary") : []) {
    summary.parentNode.open = open.includes(summary.textContent);
  }
  if (key) node.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
  return node;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

/** Resolves once what is on the page has been shown. A hidden tab shows nothing, and goes on. */
export const painted = () =>
  new Promise((resolve) =>
    document.hidden ? resolve(null) : requestAnimationFrame(() => setTimeout(resolve)),
  );

export function debounce(action, milliseconds) {
  let timer;
  return (...args) => {
    clearTimeout(timer);
    timer = setTimeout(action, milliseconds, ...args);
  };
}

/** A path that wraps after its dots, and not inside its words. */
export const breakable = (path) => path.split(/(?<=[./_-])/).flatMap((part) => [part, el("wbr")]);
