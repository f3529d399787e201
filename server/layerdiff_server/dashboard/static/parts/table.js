// Tables. A column is `{ title, cell(row), numeric, sort(row) }`.
import * as address from "lib/address.js";
import { el } from "lib/dom.js";
import { count } from "lib/format.js";

const classOf = (column) => (column.numeric ? "numeric" : column.class);

export function table(columns, rows, { heading = (column) => column.title, rowClass = null } = {}) {
  return el(
    ".table",
    el(
      "table",
      el(
        "thead",
        el(
          "tr",
          columns.map((c) => el("th", { class: classOf(c) }, heading(c))),
        ),
      ),
      el(
        "tbody",
        rows.map((row) =>
          el(
            "tr",
            { class: rowClass?.(row) },
            columns.map((c) => el("td", { class: classOf(c) }, c.cell(row))),
          ),
        ),
      ),
    ),
  );
}

/** Sorts by the address's `sort`, a column's key, falling unless it starts with "+". */
export function sortedTable(columns, rows, { offset, limit }, usualSort = "") {
  const current = address.get("sort", usualSort);
  const rising = current.startsWith("+");
  const sorter = columns.find((column) => column.key === current.replace("+", ""));
  const ordered = !sorter
    ? rows
    : rows.toSorted((a, b) => {
        const [first, second] = [sorter.sort(a), sorter.sort(b)];
        if (first == null || second == null) return +(first == null) - +(second == null);
        return (first > second ? 1 : first < second ? -1 : 0) * (rising ? 1 : -1);
      });
  function heading(column) {
    if (!column.key) return column.title;
    const [usual, reverse] = column.rising ? ["+", ""] : ["", "+"];
    const sort = (current === usual + column.key ? reverse : usual) + column.key;
    return el(
      "button.sort",
      { "data-key": `sort:${column.key}`, onclick: () => address.set({ sort, offset: null }) },
      column.title,
      column === sorter && (rising ? " ↑" : " ↓"),
    );
  }
  return table(columns, ordered.slice(offset, offset + limit), { heading });
}

export const currentOffset = (name = "offset") => Math.max(parseInt(address.get(name), 10) || 0, 0);

export function pager({ total, offset, limit }, name = "offset") {
  if (total <= limit && !offset) return null;
  const button = (text, to, disabled) =>
    el(
      "button.small",
      {
        disabled,
        "data-key": name + text,
        onclick: () => address.set({ [name]: to > 0 ? to : null }),
      },
      text,
    );
  const last = Math.min(offset + limit, total);
  return el(
    "nav.pager",
    { "aria-label": "Pages" },
    el("span.muted", `${count(Math.min(offset + 1, last))}–${count(last)} of ${count(total)}`),
    button("Previous", offset - limit, !offset),
    button("Next", offset + limit, last >= total),
  );
}
