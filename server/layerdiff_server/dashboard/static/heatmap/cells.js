// A heatmap's arrays, and what its states are called.

export const STATE = { ABSENT: 0, IDENTICAL: 1, MEASURED: 2, ALL_ZERO: 3, NONFINITE: 4 };
export const LEVELS = 255;

export const COMPARED_STATES = {
  [STATE.IDENTICAL]: "Identical",
  [STATE.ALL_ZERO]: "All zero",
  [STATE.NONFINITE]: "NaN or Inf",
  [STATE.ABSENT]: "Not compared",
};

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

export function decode(heatmap) {
  if (typeof heatmap.values !== "string") return heatmap;
  return {
    ...heatmap,
    values: unpack(heatmap.values, Float32Array),
    levels: unpack(heatmap.levels, Uint8Array),
    states: unpack(heatmap.states, Uint8Array),
  };
}

export const span = ({ label, last }, name = String) =>
  last == null ? name(label) : `${name(label)} … ${name(last)}`;

/** Whether some cells have no colour. The hatching behind the figure shows through those. */
export const hasHoles = ({ states, values }) =>
  states.some(
    (state, cell) =>
      state === STATE.ABSENT || (state === STATE.MEASURED && Number.isNaN(values[cell])),
  );
