// Around the verdict: the effect on the output, what was compared, and what else differs.
import { el } from "lib/dom.js";
import * as format from "lib/format.js";
import { card, facts } from "parts/cards.js";
import { prose } from "parts/notices.js";

const SHOWN = 5;
const KINDS = {
  environment: "Environment",
  config: "Config",
  attribute: "Attributes",
  weight: "Weights",
};

/** The output's figures leave these rows out, and so may look clean. */
export const spoiledOutputs = ({ output, layers }) =>
  layers.find(({ module }) => module === output?.module)?.nonfinite_rows ?? 0;

/** Other counts are of every copy of a token, so they may be larger than this one. */
export function tokensCompared({ coverage, layers }) {
  const hasCopies = layers.some(({ tokens }) => tokens > coverage.tokens_compared);
  return [
    hasCopies ? "Distinct tokens" : "Tokens compared",
    format.count(coverage.tokens_compared),
  ];
}

export function outputCard(report) {
  const { output, noise_output } = report;
  if (!output) return null;
  const known = (name) => output[name] != null;
  const shown = (effect, name, family) =>
    family
      ? format.measured(effect[name], effect.precision[family], family)
      : format.percent(effect[name]);
  // Beside an exact mean, a bound on the largest KL could be the smaller number.
  const hasExactMeanOnly =
    output.precision.kl_mean === "exact" && output.precision.kl_max !== "exact";
  const row = (label, name, family) => [
    label,
    [
      shown(output, name, family),
      noise_output && el(".muted.fine", `noise run: ${shown(noise_output, name, family)}`),
    ],
  ];
  const spoiled = spoiledOutputs(report);
  return card(
    ["Output", el("span.aside", format.plural(output.tokens, "token"))],
    spoiled > 0 &&
      el("p.notice.bad", `These leave out ${format.plural(spoiled, "token")} with NaN or Inf.`),
    facts([
      row("Mean KL", "kl_mean", "kl_mean"),
      !hasExactMeanOnly && row("Largest KL", "kl_max", "kl_max"),
      !hasExactMeanOnly && row("Mean JS", "js_mean", "js_mean"),
      row("Same top token", "top1_agreement"),
      row("Top-k overlap", "topk_overlap"),
      ...(known("logprob_diff_mean")
        ? [
            row("Mean |Δ log p|", "logprob_diff_mean", "logprob_diff"),
            row("Largest |Δ log p|", "logprob_diff_max", "logprob_diff"),
            row("Baseline's perplexity", "perplexity_baseline", "perplexity"),
            row("Candidate's perplexity", "perplexity_candidate", "perplexity"),
            ...(output.sequence_count === 1
              ? [row("Sequence ratio", "sequence_ratio_min", "sequence_ratio")]
              : [
                  row("Lowest sequence ratio", "sequence_ratio_min", "sequence_ratio"),
                  row("Highest sequence ratio", "sequence_ratio_max", "sequence_ratio"),
                ]),
          ]
        : []),
    ]),
  );
}

export function variationsCard({ variations }) {
  const describe = ({ kind, modules, rows, of }) =>
    el(
      "li",
      el("code", format.moduleName(modules[0])),
      modules.length > 1 && ` and ${modules.length - 1} like it`,
      el(
        "p.muted",
        kind === "batch" ? "Not batch-invariant" : "Not deterministic",
        `: ${format.count(rows)} of ${format.plural(of, "row")} with equal inputs.`,
      ),
    );
  return variations.length > 0 && card("Rounding that varies", limited(variations.map(describe)));
}

export function coverageCard(report) {
  const { coverage, is_audit } = report;
  const some = (label, value) => value > 0 && [label, format.count(value)];
  return card(
    "Coverage",
    facts([
      tokensCompared(report),
      some("Only in the baseline", coverage.tokens_baseline_only),
      some(is_audit ? "With no copy" : "Only in the candidate", coverage.tokens_candidate_only),
      some("Left out by the budget", coverage.tokens_thinned),
      ["Modules compared", format.count(coverage.modules_compared)],
      some("Frames lost", coverage.frames_lost),
    ]),
    moduleList("only in the baseline", coverage.modules_baseline_only),
    moduleList("only in the candidate", coverage.modules_candidate_only),
    moduleList("whose rows could not be paired", coverage.modules_unmapped),
    [...coverage.losses, ...coverage.unseen].map((text) => el("p.notice.warn", prose(text))),
    limited(coverage.splits.map(describeSplit)),
  );
}

function moduleList(description, modules) {
  if (!modules.length) return null;
  return el(
    "details",
    el("summary", `${format.plural(modules.length, "module")} ${description}`),
    el(
      "ul.scroll",
      modules.map((module) => el("li", el("code", format.moduleName(module)))),
    ),
  );
}

function describeSplit({ position, baseline_token, candidate_token, near_tie }) {
  const tie = near_tie == null ? "" : near_tie ? ", at a near tie" : ", not at a near tie";
  const ids = baseline_token < 0 ? "" : ` (id ${baseline_token} against ${candidate_token})`;
  return el("li.muted", `Tokens part ways at position ${position}${ids}${tie}.`);
}

export function differencesCard({ differences }) {
  const groups = Object.entries(KINDS).map(([kind, title]) => {
    const items = differences.filter((difference) => difference.kind === kind);
    return items.length > 0 && [el("h3", title), limited(items.map(describeDifference))];
  });
  return card(
    "Differences",
    differences.length ? groups : el("p.muted", "None recorded in environment, config or weights."),
  );
}

function describeDifference({ key, baseline, candidate, note }) {
  const text = (value) =>
    format.shorten(
      value == null ? "unset" : typeof value === "string" ? value : JSON.stringify(value),
      200,
    );
  return el(
    "li.difference",
    el("code", key),
    (baseline != null || candidate != null) &&
      el("p.change", el("bdi.before", text(baseline)), " → ", el("bdi.after", text(candidate))),
    note && el("p.muted", note),
  );
}

function limited(items) {
  const rest = items.slice(SHOWN);
  return [
    items.length > 0 && el("ul.stack", items.slice(0, SHOWN)),
    rest.length > 0 &&
      el(
        "details",
        el("summary", `${format.count(rest.length)} more`),
        el("ul.stack.scroll", rest),
      ),
  ];
}
