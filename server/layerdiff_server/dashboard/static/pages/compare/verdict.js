// The verdict and the culprits, in words.
import { el } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { badge, statusBadge, VERDICTS } from "../../parts/badges.js";
import { figures } from "../../parts/cards.js";
import { prose, snippet } from "../../parts/notices.js";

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
      report.gates.map(({ status, explanation }) => el("p", statusBadge(status), " ", explanation)),
      report.floor && el("p.muted", report.floor.description),
      report.notes.map((note) => el("p.muted", prose(note))),
      report.capture_hint &&
        el(
          "details",
          el("summary", "Keep these modules' whole tensors, for exact errors by channel"),
          el("p.muted", "Record both runs again with this setting:"),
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
    findings.map((finding) => findingItem(finding, culprits.get(finding.modules[0]), moduleLink)),
    !findings.length &&
      el("li.none", NO_CULPRIT[report.verdict] ?? "No module adds error of its own."),
  );
}

function findingItem({ title, modules, explanation }, first, moduleLink) {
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
    first?.trigger && el("p", first.trigger),
    first?.trigger &&
      el(
        "details",
        el("summary", format.plural(first.requests_affected, "request")),
        el("p.muted.scroll", first.requests.join("; ")),
      ),
    first?.reproducer && el("p.muted", "Reproducer: ", el("code", first.reproducer)),
    !single &&
      el(
        "p.module-list",
        modules.map((module) => [moduleLink(module), " "]),
      ),
  );
}

function evidence({ rel_l2, gain, first_position, tokens_affected, rank }) {
  return [
    rel_l2 != null && `error ≈ ${format.percent(rel_l2)}`,
    gain != null && `gain ≈ ${format.number(gain, 2)}×`,
    tokens_affected > 0 && format.plural(tokens_affected, "token"),
    first_position != null && `from position ${first_position}`,
    rank != null && `rank ${rank}`,
  ].filter(Boolean);
}

function keyFigures({ coverage, output }) {
  return figures([
    ["Tokens compared", format.count(coverage.tokens_compared)],
    ["Modules compared", format.count(coverage.modules_compared)],
    output && ["Same top token", format.percent(output.top1_agreement)],
    output && ["Mean output KL", format.measured(output.kl_mean, output.precision.kl_mean)],
  ]);
}
