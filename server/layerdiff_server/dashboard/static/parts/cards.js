// The boxes that pages are made of.
import { el } from "lib/dom.js";

/** `title` is a text, or a text and what goes beside it. */
export function card(title, ...content) {
  const [text, ...beside] = [title].flat();
  return el("section.card", el("header", el("h2", text), beside), content);
}

/** Pairs of a label and a value. Pairs that are false are left out. */
export function facts(pairs) {
  return el(
    "dl.facts",
    pairs.filter(Boolean).map(([label, value]) => [el("dt", label), el("dd", value)]),
  );
}

export function figures(pairs) {
  return el(
    "dl.figures",
    pairs.filter(Boolean).map(([label, value]) => el("div", el("dt", label), el("dd", value))),
  );
}

export const precisionKey = () => el("span.aside", "≈ estimate · ≥ ≤ bound · otherwise exact");
