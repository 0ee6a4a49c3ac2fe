// Decisions, reasons and labels, as an operator would say them.

export const DECISIONS = { accept: "Accepted", review: "Needs review" };

const REVIEW_REASONS = {
  errors_over_budget: "Labels have shown too many errors from its source.",
  source_changed: "The images from its source have changed.",
  flagged: "A flagged image is never accepted.",
  low_confidence: "Not confident enough to accept.",
};

// Empty unless the decision is review.
export const reviewInWords = ({ review_reason }) => REVIEW_REASONS[review_reason] ?? "";

const REASONS = {
  darker: "Darker than usual.",
  brighter: "Brighter than usual.",
  low_contrast: "Less contrast than usual.",
  blurrier: "Blurrier than usual.",
  noisier: "Noisier than usual.",
  colour_shift: "The colours are off.",
  blank: "Almost blank.",
  unfamiliar_content: "The content is unfamiliar.",
};

export const reasonsInWords = ({ ood_reasons }) =>
  ood_reasons.map((reason) => REASONS[reason] ?? reason).join(" ");

const KEPT_FOR = { flagged: "flagged", sample: "random sample", review: "doubtful" };

export const keptInWords = ({ kept_for }) => kept_for.map((why) => KEPT_FOR[why]).join(", ");

// Null for an image with no label.
export const labelInWords = (entry) => (entry.none_of_these ? "none of these" : entry.true_label);

export const labellerInWords = ({ labelled_by }) => labelled_by || "someone";

// Rounding must not claim all or none.
export function rounded(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${+(100 * share).toFixed(share < 0.1 || share > 0.99 ? 1 : 0)}%`;
}

export const range = ({ low, high }) => `${rounded(low)} to ${rounded(high)}`;

export const rangeInWords = (figure) =>
  figure ? `${rounded(figure.value)} (${range(figure)})` : "not known yet";

const UNITS = Object.entries({ day: 86400, hour: 3600, minute: 60, second: 1 });

// Rounded down, so that a deadline is never later than it is said to be.
export function durationInWords(seconds) {
  const fits = ([, length]) => seconds % length === 0 || seconds >= 3 * length;
  const [unit, length] = UNITS.find(fits) ?? UNITS.at(-1);
  return counted(Math.floor(seconds / length), unit);
}

export const counted = (count, one, many = `${one}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

export const versionInWords = (model, version) => `${model}, version ${version}`;

// Rounding must not claim certainty.
export function percent(probability) {
  if (probability >= 0.9995) return ">99.9%";
  return probability < 0.0005 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}
