// Numbers, times and names as they are read.

export function number(value, digits = 3) {
  if (value == null || Number.isNaN(value)) return "–";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "−∞";
  const size = Math.abs(value);
  const text =
    size !== 0 && (size < 1e-3 || size >= 1e6)
      ? value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e")
      : String(Number(value.toPrecision(digits)));
  return text.replaceAll("-", "−");
}

export const percent = (share) => (share == null ? "–" : `${number(share * 100)}%`);
export const count = (value) => value.toLocaleString("en-US");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

// A bound is a lower one, but for the metrics that fall as the error grows.
const UPPER_BOUNDS = new Set(["snr_db", "cosine", "max_abs_upper", "topk"]);

/** The sign that goes before a number that is not exact. */
export function sign(precision, metric) {
  if (precision === "exact") return "";
  if (precision === "bound") return UPPER_BOUNDS.has(metric) ? "≤ " : "≥ ";
  return "≈ ";
}

export function measured(value, precision, metric, unit = "") {
  if (value == null || Number.isNaN(value)) return "–";
  return sign(precision, metric) + number(value, metric === "cosine" ? 6 : 3) + unit;
}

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
  const seconds = (Date.now() - new Date(time)) / 1000;
  if (seconds < 60) return "just now";
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)} h ago`;
  return new Date(time).toLocaleDateString(undefined, { dateStyle: "medium" });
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
