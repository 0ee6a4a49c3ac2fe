// Decisions and reasons, as an operator would say them.

export const DECISIONS = { accept: "Accepted", review: "Needs review" };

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
