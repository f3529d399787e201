// Numbers, times and names as they are read.

const grouped = new Intl.NumberFormat("en-US", { maximumFractionDigits: 20 }).format;
const wholeDigits = (size) => String(Math.floor(size)).length;

// These round as layerdiff_core.render.numbers does, and a test compares the two.
export function number(value, digits = 3) {
  if (value == null || Number.isNaN(value)) return "–";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "−∞";
  const size = Math.abs(value);
  const text =
    size !== 0 && (size < 1e-4 || size >= 1e6)
      ? value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e")
      : grouped(Number(value.toPrecision(Math.max(digits, wholeDigits(size)))));
  return text.replaceAll("-", "−");
}

export function percent(share) {
  if (share == null) return "–";
  const isAlmostAll = share < 1 && number(share * 100) === "100";
  return `${isAlmostAll ? Math.floor(share * 1e5) / 1e3 : number(share * 100)}%`;
}

export const errorPercent = (error) => `${number(error * 100, 2)}%`;
export const count = (value) => grouped(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

// A bound is a lower one, but for the metrics that fall as the error grows.
const UPPER_BOUNDS = new Set(["snr_db", "cosine", "max_abs_upper", "topk"]);

/** The sign that goes before a number that is not exact. */
export function sign(precision, metric) {
  if (precision === "exact") return "";
  if (precision === "bound") return UPPER_BOUNDS.has(metric) ? "≤ " : "≥ ";
  return "≈ ";
}

export function measured(value, precision, metric = "") {
  if (value == null || Number.isNaN(value)) return "–";
  return sign(precision, metric) + rounded(value, metric);
}

function rounded(value, metric) {
  if (metric.endsWith("rel_l2") || metric === "own_error") return errorPercent(value);
  if (metric.startsWith("top")) return percent(value);
  if (metric === "gain") return `${number(value, value >= 2 ? 1 : 2)}×`;
  if (metric === "cosine") return value.toFixed(6).replace("-", "−");
  if (metric === "snr_db") return `${value.toFixed(1).replace("-", "−")} dB`;
  if (metric === "perplexity") return number(value, 5);
  return number(value) + (metric === "angle_deg" ? "°" : "");
}

/** Three digits, or as many more as tell the value from the limit. */
export function besideLimit(value, limit) {
  const differs = (digits) => number(value, digits) !== number(limit, digits);
  return number(value, [3, 4, 5, 6, 7, 8].find(differs));
}

/** Positions start again with each request, which looks like disorder unless it is said. */
export const positionTitle = (hasRequests) =>
  `position${hasRequests ? ", request by request" : ""}`;

export const moduleName = (module) => module || "(root)";

/** A token with its white space made visible. */
export function token(text) {
  return text
    .replaceAll("\n", "↵")
    .replaceAll("\t", "⇥")
    .replace(/^ +| +$/g, (s) => "·".repeat(s.length));
}

export const shorten = (text, length) =>
  [...text].length > length ? `${[...text].slice(0, length - 1).join("")}…` : text;

export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  if (seconds < 60) return "just now";
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)} h ago`;
  return new Date(time).toLocaleDateString(undefined, { dateStyle: "medium" });
}

/** A local time to the second, with its date unless that is today. */
export function clock(time, fractionalSecondDigits = undefined) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString(undefined, { dateStyle: "medium" })} `;
  const shown = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  return day + date.toLocaleTimeString(undefined, Object({ ...shown, fractionalSecondDigits }));
}

export function during(since, until) {
  return [since && `from ${clock(since)}`, until && `until ${clock(until)}`]
    .filter(Boolean)
    .join(" ");
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${number(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function shellWord(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

export function commit(git) {
  if (!git) return null;
  return `${git.commit.slice(0, 8)}${git.branch ? ` on ${git.branch}` : ""}${git.dirty ? ", dirty" : ""}`;
}

/** What tells runs of one name apart. */
export const runDetails = ({ id, git, started_at }) =>
  [id.slice(0, 8), commit(git), new Date(started_at).toLocaleString()].filter(Boolean).join(" · ");
