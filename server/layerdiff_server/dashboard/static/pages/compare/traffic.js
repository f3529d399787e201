// What an audit or a check saw of the traffic: the requests at fault, and the engine's conditions.
import * as address from "lib/address.js";
import { el } from "lib/dom.js";
import { clock, count, moduleName, plural } from "lib/format.js";
import { card } from "parts/cards.js";
import { currentOffset, pager, table } from "parts/table.js";

const PAGE = 10;
const STATES = { failed: ["bad", "✕"], met: ["good", "✓"], "not reached": ["plain", "–"] };

export function conditionsCard({ conditions }) {
  if (!conditions.length) return null;
  function cell({ name, description, tokens, tokens_wrong }) {
    const state = tokens_wrong ? "failed" : tokens ? "met" : "not reached";
    const [tone, glyph] = STATES[state];
    const wrong = tokens_wrong ? `${count(tokens_wrong)} of ` : "";
    return el(
      "li",
      { class: tone },
      el("code", name),
      el(
        "strong",
        `${glyph} ${state}`,
        tokens > 0 && el("span", ` · ${wrong}${plural(tokens, "token")}`),
      ),
      el("span.muted.fine", description),
    );
  }
  return card(
    ["Conditions", el("span.aside", "what the engine was seen to do")],
    el("ul.conditions", conditions.map(cell)),
  );
}

/** `drawn` lists the requests that the heatmap can show alone. An exported file has no links. */
export function requestsCard(report, drawn, hasLinks) {
  const isTold = ({ trigger }) => trigger || report.is_audit || report.conditions.length;
  const culprits = report.culprits.filter(isTold);
  const touched = new Map();
  for (const { module, requests, request_times } of culprits) {
    for (const [place, name] of requests.entries()) {
      if (!touched.has(name)) touched.set(name, { name, module, time: request_times[place] });
    }
  }
  if (!touched.size) return null;
  const rows = [...touched.values()].sort((a, b) => a.time - b.time);
  const page = { total: rows.length, offset: currentOffset("requests"), limit: PAGE };
  const total = Math.max(rows.length, ...culprits.map((each) => each.requests_affected));
  const isChosen = ({ name }) => address.get("request") === name;

  function link({ name }) {
    const href = address.link("run", { run: report.candidate.id, request: name });
    return el(hasLinks ? "a" : "span", { href: hasLinks && href }, el("bdi", name));
  }
  function choose(row) {
    const onclick = () => address.set({ request: isChosen(row) ? null : row.name, x: null });
    const text = isChosen(row) ? "Show all" : "Show alone";
    return drawn.includes(row.name) && el("button.small", { onclick, "data-key": row.name }, text);
  }
  const columns = [
    {
      title: "First wrong at",
      class: "narrow",
      cell: ({ time }) => (time ? clock(1000 * time, 3) : "–"),
    },
    { title: "Request", class: "name", cell: link },
    { title: "Module", cell: ({ module }) => el("code", moduleName(module)) },
    { title: "", numeric: true, cell: choose },
  ];
  const more = total > rows.length ? `the first ${count(rows.length)} of ` : "";
  return card(
    ["Touched requests", el("span.aside", more + plural(total, "request"))],
    table(columns, rows.slice(page.offset, page.offset + PAGE), {
      rowClass: (row) => isChosen(row) && "chosen",
    }),
    pager(page, "requests"),
  );
}
