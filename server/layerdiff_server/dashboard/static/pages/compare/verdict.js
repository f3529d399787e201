// The verdict and the culprits, in words.
import { el } from "lib/dom.js";
import * as format from "lib/format.js";
import { spoiledOutputs, tokensCompared } from "pages/compare/context.js";
import { badge, statusBadge, VERDICTS } from "parts/badges.js";
import { figures } from "parts/cards.js";
import { prose, snippet } from "parts/notices.js";

const NO_CULPRIT = {
  regression: "No single module could be named.",
  inconclusive: "No module is named, and none is cleared.",
};

/** `moduleLink(module, text)` gives a link to the module's page. */
export function verdictCard(report, moduleLink) {
  const { label, tone, glyph } = VERDICTS[report.verdict];
  return el(
    "section.card.verdict",
    { class: tone },
    el(
      ".verdict-text",
      el("h2", { id: "verdict" }, el("span.glyph", glyph), label),
      el("p.summary", prose(report.summary)),
      culpritList(report, moduleLink),
      otherReasons(report),
      report.gates.map((gate) => gateLine(gate)),
      report.proof && proofLine(report),
      report.reproduction && el("p", prose(report.reproduction.description)),
      report.reproduction?.command && snippet(report.reproduction.command),
      report.floor && isAllNoise(report) && el("p.muted", report.floor.description),
      report.notes.map((note) => el("p.muted", prose(note))),
      report.capture_hint &&
        el(
          "details",
          el("summary", "Keep these modules' whole tensors, for exact errors by channel"),
          el("p.muted", "Record again with this setting:"),
          snippet(report.capture_hint),
        ),
      Object.keys(report.inferred_map).length > 0 &&
        el(
          "details",
          el("summary", "Modules that were paired by their values"),
          el("p.muted", prose("Save this to a file, edit it, and pass it back with `--map`:")),
          snippet(JSON.stringify(report.inferred_map, null, 1)),
        ),
      report.isolate_command &&
        el(
          "details",
          el("summary", "Find every culprit, its harm and its cause"),
          el("p.muted", "Run this, with each side's variables:"),
          snippet(report.isolate_command),
        ),
    ),
    keyFigures(report),
  );
}

/** The faults and doubts that the summary had no room for. */
function otherReasons({ reasons, summary }) {
  const untold = reasons.filter(
    ({ kind, message }) => ["fault", "doubt"].includes(kind) && !summary.includes(message),
  );
  return [...new Set(untold.map(({ message }) => message))].map((message) =>
    el("p", prose(message)),
  );
}

/** The sentence on a failed or undecided gate, with its value, is among the reasons. */
function gateLine({ gate, limit, status, value, noise_value, precision }) {
  const sign = format.sign(precision, gate.replace("min_", ""));
  const shown = (number) => sign + format.besideLimit(number, limit);
  return el(
    "p.gate",
    statusBadge(status),
    el("code", `--${gate.replaceAll("_", "-")} ${limit}`),
    status === "passed" && el("span", shown(value)),
    noise_value != null && el("span.muted", `noise run: ${shown(noise_value)}`),
  );
}

function proofLine({ proof, culprits }) {
  if (!culprits.length) return null;
  const [metric, name] = proof.kl_before == null ? ["rel_l2", "relative error"] : ["kl", "mean KL"];
  const shown = (value) => (value == null ? "not finite" : format.measured(value, "exact", metric));
  return el(
    "p",
    el("strong", "Proof. "),
    `The output's ${name} is ${shown(proof[`${metric}_before`])}. With the culprits' tensors `,
    `replaced by the baseline's, it is ${shown(proof[`${metric}_after`])}. `,
    el("strong", proof.unexplained ? "Something is still unexplained." : "That accounts for it."),
  );
}

function noCulprit({ verdict, layers, reasons }) {
  const accepted = layers.filter((layer) => layer.accepted).length;
  if (verdict in NO_CULPRIT) {
    const faults = reasons.filter(({ kind }) => kind === "fault");
    const isOfGates = faults.length > 0 && faults.every(({ code }) => code === "gate_failed");
    return isOfGates ? "The output is beyond a gate. No module is named." : NO_CULPRIT[verdict];
  }
  if (accepted) return `The quantization of ${format.plural(accepted, "module")} is accepted.`;
  const isAllowed = layers.some((layer) => layer.grade === "accepted");
  return isAllowed ? "No module adds more error than it may." : "No module adds error of its own.";
}

/** Beside a culprit or an accepted quantization, the least fault that shows would mislead. */
const isAllNoise = ({ culprits, layers }) => !culprits.length && !layers.some((l) => l.accepted);

function culpritList(report, moduleLink) {
  const culprits = new Map(report.culprits.map((culprit) => [culprit.module, culprit]));
  const told = new Set(report.findings.flatMap((finding) => finding.modules));
  const findings = [
    ...report.findings,
    ...report.culprits
      .filter(({ module }) => !told.has(module))
      .map(({ module, explanation }) => ({ title: module, modules: [module], explanation })),
  ];
  return el(
    "ol.culprits",
    { id: "culprits", "aria-label": "Culprits" },
    findings.map((finding) =>
      findingItem(finding, culprits.get(finding.modules[0]), report.summary, moduleLink),
    ),
    !findings.length && el("li.none", noCulprit(report)),
  );
}

function findingItem({ title, modules, explanation }, first, summary, moduleLink) {
  const single = modules.length === 1;
  return el(
    "li",
    el(
      ".culprit-title",
      single ? moduleLink(modules[0]) : el("code", title),
      first?.cls && el("span.muted", first.cls),
      single && first && evidence(first).map((text) => badge(text)),
    ),
    el("p", prose(explanation)),
    first?.trigger && !summary.includes(first.trigger) && el("p", first.trigger),
    first?.reproducer && el("p.muted", "Reproducer: ", el("code", first.reproducer)),
    !single &&
      el(
        "p.module-list",
        modules.map((module) => [moduleLink(module), " "]),
      ),
  );
}

/** The explanation has the error and the gain. */
function evidence({ first_position, tokens_affected, rank, condition }) {
  return [
    condition && `needs ${condition}`,
    tokens_affected > 0 && format.plural(tokens_affected, "token"),
    first_position != null && `from position ${first_position}`,
    rank != null && `rank ${rank}`,
  ].filter(Boolean);
}

function keyFigures(report) {
  const { coverage } = report;
  const spoiled = spoiledOutputs(report);
  const output = !spoiled && report.output;
  return figures([
    tokensCompared(report),
    ["Modules compared", format.count(coverage.modules_compared)],
    spoiled > 0 && ["Outputs with NaN or Inf", format.count(spoiled)],
    output && ["Same top token", format.percent(output.top1_agreement)],
    output && ["Mean output KL", format.measured(output.kl_mean, output.precision.kl_mean)],
  ]);
}
