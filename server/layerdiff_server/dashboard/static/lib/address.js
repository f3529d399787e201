// The page's state lives in its address, so that every view can be linked to and restored.
// Addresses are relative: the server may sit under a path prefix.

let params = new URLSearchParams(location.search);
const listeners = [];

export const get = (name, fallback = "") => params.get(name) ?? fallback;
export const all = (name) => params.getAll(name);
export const has = (name) => params.has(name);

/** Those of the named parameters that are set, for passing on. */
export function pick(...names) {
  return Object.fromEntries(names.filter(has).map((name) => [name, all(name)]));
}

export function query(values) {
  const result = new URLSearchParams();
  for (const [name, value] of Object.entries(values)) {
    for (const item of [value].flat()) if (item != null) result.append(name, item);
  }
  return result.size ? `?${result}` : "";
}

export const link = (page, values = {}) => `./${page}${query({ ...pick("project"), ...values })}`;

/** This page's address with some parameters changed. */
export const changed = (changes) =>
  location.pathname + query({ ...pick(...params.keys()), ...changes });

/** Null removes a parameter. `replace` keeps the change out of the Back button's history. */
export function set(changes, { replace = false } = {}) {
  const next = query({ ...pick(...params.keys()), ...changes });
  params = new URLSearchParams(next);
  if (location.protocol.startsWith("http")) {
    history[replace ? "replaceState" : "pushState"](null, "", next || location.pathname);
  }
  for (const listener of listeners) listener();
}

/** Call `action` whenever one of the named parameters changes. */
export function watch(names, action) {
  let seen = query(pick(...names));
  listeners.push(() => {
    const now = query(pick(...names));
    if (now === seen) return;
    seen = now;
    action();
  });
}

addEventListener("popstate", () => {
  params = new URLSearchParams(location.search);
  for (const listener of listeners) listener();
});
