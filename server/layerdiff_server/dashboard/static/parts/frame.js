// What every page has: the top bar and the place for its content.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import { shortcut, showShortcuts } from "lib/keys.js";
import { toggleTheme } from "lib/theme.js";
import { problem } from "parts/notices.js";

const SECTIONS = [
  ["", "Runs", "r"],
  ["history", "History", "h"],
];

export const setTitle = (text) => (document.title = `${text} · layerdiff`);

/** Gives the page's <main>. An exported file has no server to link to. */
export function frame(section, { exported = false } = {}) {
  const main = el("main");
  const brand = [el("span.logo"), "layerdiff"];
  document.body.append(
    el(
      "header.topbar",
      exported ? el("span.brand", brand) : el("a.brand", { href: address.link("") }, brand),
      exported ? el("span.muted", "Exported comparison") : [projectMenu(), navigation(section)],
      el("span.spacer"),
      el("button.quiet.wide-only", { onclick: showShortcuts }, "Keys"),
      el("button.quiet", { onclick: toggleTheme, title: "Switch between light and dark" }, "Theme"),
      !exported && el("button.quiet", { onclick: signOut }, "Sign out"),
    ),
    main,
  );
  addEventListener("withdrawn", (event) => {
    const { title, message } = Object(event);
    const back = title === "Gone" && el("a", { href: address.link("") }, "Go to the runs");
    document.body.replaceChildren(el("main", problem({ message }), back));
    setTitle(title);
  });
  // The Back button may bring a page out of memory, with its data, after a sign-out.
  addEventListener("pageshow", ({ persisted }) => persisted && !exported && location.reload());
  shortcut("t", "Switch between light and dark", toggleTheme);
  shortcut("?", "Show this list", showShortcuts);
  return main;
}

function navigation(section) {
  return el(
    "nav",
    { "aria-label": "Sections" },
    SECTIONS.map(([page, text, key]) => {
      const href = address.link(page);
      shortcut(key, `Go to ${text}`, () => location.assign(href));
      return el("a", { href, "aria-current": page === section && "page" }, text);
    }),
  );
}

function projectMenu() {
  const current = document.body.dataset.project;
  const option = (name) => el("option", { value: name, selected: name === current }, name);
  const menu = el(
    "select",
    {
      "aria-label": "Project",
      onchange: () => location.assign(address.link("", { project: menu.value })),
    },
    option(current),
  );
  api.get("projects", { limit: 1000 }).then(
    ({ items }) =>
      fill(menu, [...new Set([current, ...items.map((p) => p.name)])].sort().map(option)),
    () => (menu.disabled = true), // the page's own request reports the cause
  );
  return menu;
}

async function signOut() {
  await api.request("POST", "logout").finally(() => location.reload());
}
