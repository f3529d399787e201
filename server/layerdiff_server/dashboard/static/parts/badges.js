// Small labels of state.
import { el } from "lib/dom.js";

export const VERDICTS = {
  identical: { label: "Identical", tone: "good", glyph: "=" },
  within_noise: { label: "Within noise", tone: "good", glyph: "✓" },
  regression: { label: "Regression", tone: "bad", glyph: "✕" },
  inconclusive: { label: "Inconclusive", tone: "warn", glyph: "?" },
};

const TONES = {
  safe: "good",
  passed: "good",
  warn: "warn",
  warning: "warn",
  undecided: "warn",
  fail: "bad",
  failed: "bad",
  error: "bad",
  "at fault": "bad",
};

export const badge = (text, tone = "plain", title) =>
  el("span.badge", { class: tone, title }, text);
export const statusBadge = (status) => badge(status, TONES[status]);
export const liveBadge = () => badge("Live", "live", "Frames are arriving");

export function verdictBadge(verdict) {
  const { label, tone, glyph } = VERDICTS[verdict];
  return badge(`${glyph} ${label}`, tone);
}

export const gateBadges = ({ failed_gates }) =>
  failed_gates.map((flag) => badge(`Gate ${flag}`, "bad", "This gate failed"));

/** What is wrong with a run, or special about it, whatever its verdict. */
export function runBadges({ is_noise, nonfinite, regresses, verdict, failed_checks }) {
  return [
    is_noise && badge("Noise run", "accent"),
    nonfinite.length > 0 && badge("NaN or Inf", "bad", `Made by ${nonfinite.join(", ")}`),
    regresses && verdict !== "regression" && !failed_checks && badge("Audit finding", "bad"),
  ];
}
