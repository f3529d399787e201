// The module filter of an exported file. It follows layerdiff_core.config.rules and
// grid/selection.py, and tests/dashboard/test_export.py compares the two.

const TERM = /(?:\{[^{}]*\}|\[[^[\]]*\]|[^,; ])+/g;
const LAYERS = /^(\d+)(?:(-|\.\.)(\d*))?$/;
const GLOB = /(\*+)|(?<![^.])(\d+)-(\d*)(?![^.])|\[(!?)([^[\]{}]+)\]|\{([^{}]*)\}|(.)/gs;

/** Gives a test of a module's path and class. Text that is no rule only matches part of a path. */
export function moduleFilter(text) {
  let chooses = (_path, _cls) => false;
  try {
    chooses = parseRules(text);
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
  }
  const needle = text.trim().toLowerCase();
  return (path, cls) =>
    path.toLowerCase().includes(needle) || chooses(path.toLowerCase(), cls.toLowerCase());
}

function parseRules(text) {
  const cleaned = text
    .toLowerCase()
    .replace(/["'“”‘’\s]+/g, " ")
    .replace(/[‐‑–—−]/g, "-")
    .trim()
    .replace(/^\[([^[\]]*)\]$/, "$1")
    .replace(/ ?([:=&]) ?|(!) |(?<=\d) ?(-) ?(?=\d)/g, "$1$2$3")
    .replace(/(?<![^,; !&])(layers?) (?=\d)/g, "$1:")
    .replace(/\blayers?[:=][\d.-]+(?: ?, ?\d[\d.-]*(?![^,; &]))*/g, (list) =>
      list.replace(/ ?, ?/g, "+"),
    );
  const [wanted, unwanted] = [[], []];
  for (const term of cleaned.match(TERM) ?? []) {
    const tests = term.replace(/^!/, "").split("&").map(parseTest);
    (term.startsWith("!") ? unwanted : wanted).push(tests);
  }
  return (path, cls) => {
    const any = (rules) => rules.some((tests) => tests.every((test) => test(path, cls)));
    return (wanted.length ? any(wanted) : unwanted.length > 0) && !any(unwanted);
  };
}

function parseTest(part) {
  const [, kind, value] = part.replaceAll("=", ":").match(/^(?:([^:]*):)?(.*)$/s);
  if (!value || /[\\^$|()]/.test(part)) throw new SyntaxError(part);
  if (/^layers?$/.test(kind) || (kind == null && LAYERS.test(value))) return layerTest(value);
  if (/^(class|cls|type)$/.test(kind)) return classTest(value);
  if (/^(path|name)$/.test(kind)) return pathTest(value);
  if (kind != null) throw new SyntaxError(part);
  const tests = [pathTest(value === "all" ? "*" : value)];
  if (/^(torch\.nn\.|nn\.|[^.]*$)/.test(value)) tests.push(classTest(value));
  return (path, cls) => tests.some((test) => test(path, cls));
}

function layerTest(value) {
  const items = value.replace(/^[[{]+|[\]}]+$/g, "").split(/[+,]/);
  const ranges = items.map((item) => {
    const match = item.trim().match(LAYERS);
    if (!match) throw new SyntaxError(item);
    return numberRange(match[1], match[2] ? match[3] : match[1]);
  });
  return (path) => ranges.some((holds) => holds(path.match(/(?<![^.])\d+(?![^.])/)?.[0]));
}

function numberRange(low, high) {
  if (high && Number(high) < Number(low)) throw new SyntaxError(high);
  return (digits) => Number(digits) >= Number(low) && Number(digits) <= Number(high || Infinity);
}

function classTest(value) {
  const ends = glob(value.split(".").at(-1));
  return (_, cls) => cls !== "" && ends(cls, [0]).includes(cls.length);
}

function pathTest(value) {
  const pattern = value.replace(/^\**\.(?=.)/, "");
  const globs = [pattern, pattern.replace(/(?<=\w)\[(\d+(?:-\d+)?)\](?![^.])/g, ".$1")].map(glob);
  return (path, _cls) => {
    const starts = [0, ...[...path.matchAll(/\./g)].map((dot) => dot.index + 1)];
    return globs.some((ends) => ends(path, starts).includes(path.length));
  };
}

/** Gives a function from the places in a text where a match may start to those where it ends. */
function glob(pattern) {
  const steps = [...pattern.matchAll(GLOB)].map(globStep);
  const advance = (text, starts, step) => [...new Set(starts.flatMap((at) => step(text, at)))];
  return (text, starts) => steps.reduce((places, step) => advance(text, places, step), starts);
}

function globStep([, star, low, high, negated, set, choices, one]) {
  if (star) return (text, at) => Array.from({ length: text.length - at + 1 }, (_, n) => at + n);
  if (low) {
    const holds = numberRange(low, high);
    return (text, at) => {
      const digits = (!at || text[at - 1] === ".") && text.slice(at).match(/^\d+(?![^.])/)?.[0];
      return digits && holds(digits) ? [at + digits.length] : [];
    };
  }
  if (choices != null) {
    const globs = choices.split(",").map((choice) => glob(choice.trim()));
    return (text, at) => globs.flatMap((ends) => ends(text, [at]));
  }
  if (one && "[]{}".includes(one)) throw new SyntaxError(one);
  const spans = [...(set ?? "").matchAll(/(.)(?:-(.))?/g)];
  const inSet = (each) => spans.some(([, first, last = first]) => first <= each && each <= last);
  const accepts = (each) => (set ? inSet(each) === !negated : one === "?" || one === each);
  return (text, at) => (at < text.length && accepts(text[at]) ? [at + 1] : []);
}
