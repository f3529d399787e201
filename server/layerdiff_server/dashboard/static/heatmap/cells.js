// A heatmap's arrays, and what its states are called.
import { clock } from "lib/format.js";

export const STATE = { ABSENT: 0, IDENTICAL: 1, MEASURED: 2, ALL_ZERO: 3, NONFINITE: 4 };
export const LEVELS = 255;

export const COMPARED_STATES = {
  [STATE.IDENTICAL]: "Identical",
  [STATE.ALL_ZERO]: "All zero",
  [STATE.NONFINITE]: "NaN or Inf",
  [STATE.ABSENT]: "Not compared",
};

export const AUDITED_STATES = { ...COMPARED_STATES, [STATE.IDENTICAL]: "Copies agree" };

export const RECORDED_STATES = {
  [STATE.ALL_ZERO]: "All zero",
  [STATE.NONFINITE]: "NaN or Inf",
  [STATE.ABSENT]: "Not recorded",
};

function unpack(text, Type) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return new Type(bytes.buffer);
}

/** The server labels the bins of time with Unix milliseconds, since it lacks the reader's zone. */
function withClockTimes(axis) {
  const isFine = axis.edges.at(-1) - axis.edges[0] < 20_000;
  const shown = (time) => clock(Number(time), isFine ? 3 : undefined);
  const headings = axis.headings.map((each) => ({
    ...each,
    label: shown(each.label),
    last: shown(each.last),
  }));
  return { ...axis, headings };
}

export function decode(heatmap) {
  if (typeof heatmap.values !== "string") return heatmap;
  return {
    ...heatmap,
    columns: heatmap.columns?.title === "time" ? withClockTimes(heatmap.columns) : heatmap.columns,
    values: unpack(heatmap.values, Float32Array),
    levels: unpack(heatmap.levels, Uint8Array),
    states: unpack(heatmap.states, Uint8Array),
  };
}

export const span = ({ label, last }, name = (text) => text) =>
  last == null ? name(label) : `${name(label)} … ${name(last)}`;

/** Whether some cells have no colour. The hatching behind the figure shows through those. */
export const hasHoles = ({ states, values }) =>
  states.some(
    (state, cell) =>
      state === STATE.ABSENT || (state === STATE.MEASURED && Number.isNaN(values[cell])),
  );
