// A layer's metrics and its operator class, as they are read.
import { measured } from "lib/format.js";

export const CLASSES = {
  A: "routers, softmax and logits",
  B: "norms",
  C: "q, k, v and the KV cache",
  D: "everything else",
};

export const METRICS = {
  rel_l2: "Relative L2",
  snr_db: "SNR",
  cosine: "Cosine",
  angle_deg: "Angle",
  norm_ratio: "Norm ratio",
  ipd: "IPD",
  median_row_rel_l2: "Median token",
  worst_row_rel_l2: "Worst token",
  noise_rel_l2: "Noise",
  gain: "Gain",
  own_error: "Own error",
  harm: "Harm",
  max_abs_lower: "Max error, at least",
  max_abs_upper: "Max error, at most",
  kl: "KL",
  js: "JS",
  topk: "Top-k overlap",
};

export function layerMetric(layer, metric) {
  if (layer.identical && metric === "snr_db") return "∞";
  if ((layer.identical || layer.grade === "accepted") && metric === "gain") return "–";
  if (layer.nonfinite_rows >= Math.max(layer.tokens, 1) && metric !== "harm") return "–";
  const usual = metric.endsWith("row_rel_l2") ? layer.precision.rel_l2 : undefined;
  return measured(layer[metric], layer.precision[metric] ?? usual, metric);
}

/** `grades` has the words for those modules whose grade would seem to contradict the verdict. */
export function withShownGrades({ report, grades }) {
  const shown = new Map(Object.entries(grades));
  const layers = report.layers.map((layer) => ({
    ...layer,
    grade: shown.get(layer.module) ?? layer.grade,
  }));
  return { ...report, layers };
}

export const headline = (layer) =>
  layer.nonfinite_rows > 0
    ? "NaN or Inf"
    : `${METRICS[layer.headline] ?? layer.headline} ${layerMetric(layer, layer.headline)}`;
