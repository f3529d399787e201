// Findings that need no baseline.
import { el } from "lib/dom.js";
import { moduleName } from "lib/format.js";
import { statusBadge } from "parts/badges.js";
import { card } from "parts/cards.js";

const SHOWN = 4;

export function healthCard(title, findings) {
  if (!findings.length) return null;
  const item = ({ severity, module, message }) =>
    el("li", statusBadge(severity), " ", el("code", moduleName(module)), el("p.muted", message));
  const rest = findings.slice(SHOWN);
  return card(
    title,
    el("ul.stack", findings.slice(0, SHOWN).map(item)),
    rest.length > 0 &&
      el("details", el("summary", `${rest.length} more`), el("ul.stack", rest.map(item))),
  );
}
