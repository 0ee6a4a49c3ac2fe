// One image and its answer.

import { copyOf, textElement, write } from "./elements.js";
import { DECISIONS, percent, reasonsInWords, reviewInWords, versionInWords } from "./words.js";

const SET_SHOWN = 12;

export class Card {
  constructor(file, onRetry) {
    this.file = file;
    this.onRetry = onRetry;
    this.element = copyOf("card").firstElementChild;
    this.element.setAttribute("aria-label", file.name);
    this.outcome = this.element.querySelector(".outcome");
    this.preview = URL.createObjectURL(file);
    const image = this.element.querySelector("img");
    // The server reads formats that a browser does not, such as TIFF.
    image.onerror = () => image.replaceWith(textElement("div", "No preview", "blank muted"));
    image.src = this.preview;
    write(this.element, "figcaption", file.name);
  }

  remove() {
    URL.revokeObjectURL(this.preview);
    this.element.remove();
  }

  showWaiting() {
    this.answeredBy = null;
    this.outcome.replaceChildren(textElement("p", "Waiting for the answer…", "muted"));
  }

  showRefusal(refusal) {
    const view = copyOf("failure");
    write(view, "span", refusal.message);
    const retry = view.querySelector("button");
    retry.hidden = !refusal.isPassing;
    retry.onclick = () => this.onRetry(this);
    this.outcome.replaceChildren(view);
  }

  showAnswer(result, model) {
    const view = copyOf("answer");
    this.answeredBy = versionInWords(result.model, result.version);
    write(view, ".answered-by", this.answeredBy);
    write(view, ".label", result.label);
    view.querySelector(".flag").classList.add(result.ood ? "warning" : "good");
    const [verdict, reason] = flagInWords(result, model);
    write(view, ".flag strong", verdict);
    write(view, ".flag span", reason);
    write(view, ".reasons", reasonsInWords(result));
    if (result.decision) showDecision(view.querySelector(".decision"), result, model);
    view
      .querySelector(".confidences")
      .append(
        bar("Moderated confidence", result.confidence, "moderated"),
        bar("Plain softmax", result.map_confidence, "plain"),
      );
    view.querySelector(".top").append(...result.top.map((top) => bar(top.label, top.probability)));
    write(view, ".promise", result.ood ? "unreliable for this image" : "the classes not ruled out");
    view.querySelector(".set").append(...setItems(result.prediction_set));
    write(view, "pre", JSON.stringify(result, null, 2));
    this.outcome.replaceChildren(view);
  }
}

function showDecision(notice, result, model) {
  notice.hidden = false;
  notice.classList.add(result.decision === "accept" ? "good" : "warning");
  write(notice, "strong", `${DECISIONS[result.decision]}.`);
  write(notice, "span", groundsInWords(result, model));
}

function groundsInWords(result, { max_error }) {
  const { decision, review_reason } = result;
  if (review_reason && review_reason !== "low_confidence") return reviewInWords(result);
  const budget = `to keep errors among accepted images within ${percent(max_error)}`;
  return `${decision === "accept" ? "Confident" : "Not confident"} enough ${budget}.`;
}

function flagInWords({ ood, ood_p_value }, { false_flag_rate }) {
  const share = `${percent(ood_p_value)} of ordinary images stand out this much`;
  const rule = `the flag is raised at ${percent(false_flag_rate)} or less`;
  return ood
    ? ["Unusual image: do not trust the label.", `Only ${share}; ${rule}.`]
    : ["Nothing unusual found.", `${share}; ${rule}.`];
}

function setItems(labels) {
  const items = labels.slice(0, SET_SHOWN).map((label) => textElement("li", label));
  const rest = labels.length - SET_SHOWN;
  return rest > 0 ? [...items, textElement("li", `and ${rest} more`, "rest muted")] : items;
}

function bar(name, probability, kind) {
  const view = copyOf("bar").firstElementChild;
  if (kind) view.classList.add(kind);
  write(view, ".name", name);
  write(view, ".share", percent(probability));
  view.querySelector(".fill").style.width = `${100 * probability}%`;
  return view;
}
