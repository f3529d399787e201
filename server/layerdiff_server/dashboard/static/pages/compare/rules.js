// The module filter of an exported file: the common forms of the rules that the server reads.

/** Gives a test of a module's path and class. */
export function moduleFilter(text) {
  const needle = text.trim().toLowerCase();
  const terms = needle.match(/(?:\{[^{}]*\}|[^,; ])+/g) ?? [];
  const rules = (listed) => listed.map((term) => term.replace(/^!/, "").split("&").map(parseTest));
  const wanted = rules(terms.filter((term) => !term.startsWith("!")));
  const unwanted = rules(terms.filter((term) => term.startsWith("!")));
  return (...names) => {
    const [path, cls] = names.map((name) => name.toLowerCase());
    const any = (listed) => listed.some((tests) => tests.every((test) => test(path, cls)));
    return path.includes(needle) || ((!wanted.length || any(wanted)) && !any(unwanted));
  };
}

function parseTest(part) {
  const [, kind, value] = part.match(/^(?:(layers?|class|cls|type|path|name)[:=])?(.*)$/s);
  if (kind?.startsWith("layer")) {
    const [first, last = first] = value.split("-");
    return (path) => {
      const layer = Number(path.match(/(?:^|\.)(\d+)(?:\.|$)/)?.[1]);
      return layer >= Number(first) && layer <= Number(last || Infinity);
    };
  }
  const source = value
    .replace(/[.+^$()|[\]\\]/g, "\\$&")
    .replace(/\*+/g, ".*")
    .replaceAll("?", ".")
    .replace(/\{([^{}]*)\}|[{}]/g, (all, listed) => `(?:${listed?.replaceAll(",", "|") ?? ""})`);
  const pattern = new RegExp(`(?:^|\\.)${source}$`);
  if (["class", "cls", "type"].includes(kind)) return (_, cls) => pattern.test(cls);
  return (path, cls) => pattern.test(path) || (!kind && pattern.test(cls));
}
