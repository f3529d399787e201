// What audits have found in a run.
import * as address from "lib/address.js";
import { el } from "lib/dom.js";
import { ago, moduleName } from "lib/format.js";
import { card } from "parts/cards.js";
import { prose } from "parts/notices.js";

export const auditAddress = (run, window = {}) =>
  address.link("compare", { candidate: run.id, options: '{"audit":"copies"}', ...window });

export function findingsCard(run, findings) {
  function item({ source, found_at, culprit, reference, since, until }) {
    const pair = { baseline: reference, candidate: run.id, noise: "", since, until };
    const href = reference ? address.link("compare", pair) : auditAddress(run, { since, until });
    const how = source === "copies" ? "among copies" : "against the reference";
    return el(
      "li",
      el("a", { href }, el("code", moduleName(culprit.module))),
      el("span.muted", ` ${how}, ${ago(found_at)}`),
      el("p", prose(culprit.explanation), " ", culprit.trigger),
    );
  }
  return findings.length > 0 && card("Audit findings", el("ul.stack", findings.map(item)));
}
