// The verdict and the culprits, in words.
import { el } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { badge, VERDICTS } from "../../parts/badges.js";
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
      report.notes.map((note) => el("p.muted", prose(note))),
      report.capture_hint &&
        el(
          "details",
          el("summary", "Keep these modules' whole tensors, for exact errors by channel"),
          el("p.muted", "Record both runs again with this setting:"),
          snippet(report.capture_hint),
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
