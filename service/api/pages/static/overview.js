// The overview: each source's state, its figures and the next step.

import { call, preview } from "./api.js";
import { confusionTable, figure, plot, when } from "./charts.js";
import { byId, copyOf, textElement, write } from "./elements.js";
import { hideProblem, onNewKey, repeat, showProblem } from "./problem.js";
import { storeNotices } from "./store.js";
import { counted, range, reasonsInWords, rounded } from "./words.js";

const REFRESH_SECONDS = 10;
const MOST_SOURCES = 1000;
const ALMOST_A_WEEK = 6.5 * 86_400_000; // as far as the counts reach back
// Only the browser knows under which address a proxy serves the server.
const server = new URL(".", location.origin + location.pathname).href.slice(0, -1);

let limit = 50;
let latest = 0; // so that a slow reply cannot replace a later one
let pictures = new Map(); // by id, so that a refresh fetches only new ones
const opened = new Set(); // the rows whose confusion table is open

const notice = (text, tone = "muted") => textElement("p", text, `notice ${tone}`);

async function refresh() {
  const turn = ++latest;
  try {
    const overview = await call(`v1/overview?${new URLSearchParams({ server, limit })}`);
    if (turn !== latest) return;
    hideProblem();
    show(overview);
  } catch (error) {
    if (turn !== latest) return;
    byId("models").classList.add("is-stale");
    byId("headline").textContent = "The present state is not known.";
    showProblem(error);
  }
}

function show({ time, store, models }) {
  const [earlier, focused] = [pictures, document.activeElement.dataset.key];
  const ids = models.flatMap((model) => model.sources.flatMap((row) => row.recent_ids));
  pictures = new Map(ids.map((id) => [id, earlier.get(id) ?? picture(id)]));
  for (const [id, image] of earlier) if (!pictures.has(id)) whenSeen.unobserve(image);
  const summary = headline(models);
  if (byId("headline").textContent !== summary) byId("headline").textContent = summary;
  byId("notices").replaceChildren(...notices(store));
  byId("models").replaceChildren(...models.map((model) => modelView(model, Date.parse(time))));
  byId("models").classList.remove("is-stale");
  byId("updated").textContent = `As this server saw it at ${when(time, true)}.`;
  const controls = [...document.querySelectorAll("[data-key]")];
  controls.find((each) => each.dataset.key === focused)?.focus({ preventScroll: true });
}

function headline(models) {
  const rows = models.flatMap((model) => model.sources);
  const total = models.reduce((sum, model) => sum + model.total_sources, 0);
  const needy = rows.filter((row) => row.next_step.kind !== "nothing").length;
  const isCut = (model) => model.total_sources > limit && model.sources.at(-1).concern;
  if (models.some((model) => model.load_errors.length)) return "A model has a fault.";
  if (!total) return "No live image has come yet.";
  if (!needy) return "No source needs attention.";
  const [least, verb] = [models.some(isCut) ? "At least " : "", needy === 1 ? "needs" : "need"];
  return `${least}${needy} of ${counted(total, "source")} ${verb} attention.`;
}

function notices(store) {
  const sampling = "--sample-rate 0.05";
  const noStore = `No images are kept. For pictures and labels, serve with --flagged-dir FOLDER ${sampling}.`;
  const noSample = `No random sample is kept. To measure the accuracy, serve with ${sampling}.`;
  if (!store) return [notice(noStore)];
  return [...storeNotices(store), ...(store.sample_rate ? [] : [notice(noSample)])];
}

function modelView(model, now) {
  const view = copyOf("model");
  write(view, ".name", model.model);
  write(view, ".version", model.version ? `version ${model.version}` : "not loaded");
  const noBudget = "It has no error budget, so it accepts and stops nothing. Fit with --max-error.";
  const noTraffic = "No live image yet. Name each camera or client with ?source=NAME.";
  const notes = [
    ...model.load_errors.map((error) => notice(error, "bad")),
    model.version && !model.max_error && notice(noBudget),
    model.version && !model.total_sources && notice(noTraffic),
    model.candidate && fillStep(textElement("div", "", "step"), model.candidate, model.model),
  ];
  view.querySelector(".notes").append(...notes.filter(Boolean));
  view.querySelector(".sources").append(...model.sources.map((row) => rowView(model, row, now)));
  const more = view.querySelector(".more");
  more.hidden = model.total_sources === model.sources.length;
  more.disabled = limit === MOST_SOURCES;
  more.textContent = counted(model.total_sources - model.sources.length, "more source");
  more.onclick = () => {
    limit = Math.min(4 * limit, MOST_SOURCES);
    refresh();
  };
  return view;
}

function rowView(model, row, now) {
  const [view, key] = [copyOf("source"), JSON.stringify([model.model, row.source])];
  const tone = row.guard !== "trusted" ? "bad" : row.concern ? "warning" : "good";
  view.querySelector("article").dataset.tone = tone;
  view.querySelector(".state").classList.add(tone);
  write(view, "h3", row.source || "Images with no source");
  write(view, ".state", stateInWords(row, now));
  write(view, ".why", why(row));
  view.querySelector(".pictures").append(...row.recent_ids.map((id) => pictures.get(id)));
  fillFigures(view, row);
  view.querySelector(".plot").append(...plot(row, now));

  const confusion = view.querySelector(".confusion");
  confusion.hidden = !row.confusion.length;
  confusion.open = opened.has(key);
  confusion.ontoggle = () => (confusion.open ? opened.add(key) : opened.delete(key));
  confusion.querySelector("summary").dataset.key = `table ${key}`;
  confusion.querySelector("div").append(confusionTable(row.confusion));
  fillStep(view.querySelector(".step"), row.next_step, key);
  return view;
}

function stateInWords({ guard_since, since, max_error }, now) {
  if (guard_since) return `${max_error ? "Stopped" : "Not trusted"} since ${when(guard_since)}`;
  if (!since) return "Trusted";
  return `Trusted ${now - Date.parse(since) > ALMOST_A_WEEK ? "all week" : `since ${when(since)}`}`;
}

function why(row) {
  const flagged = `${rounded(row.flags / row.images)} of its images are flagged`;
  const flags = row.images && `${flagged}, where ${rounded(row.false_flag_rate)} is usual.`;
  const reasons = Object.keys(row.ood_reasons).filter((r) => row.ood_reasons[r] > row.flags / 3);
  const how = [flags, reasonsInWords({ ood_reasons: reasons.slice(0, 2) })];
  const stop = row.max_error ? ", so every answer goes to review." : ".";
  const classes = row.new_classes.map((name) => `“${name}”`).join(", ");
  const sentences = {
    errors_over_budget: [`Labels show too many errors among its accepted answers${stop}`],
    source_changed: [`Its images have changed${stop}`, ...how],
    low_accuracy: ["Labels show that it is right less often than on the validation images."],
    new_class: [],
    accepts_nothing: ["No answer is sure enough for the error budget, so all go to review."],
    many_flags: how,
  }[row.concern] ?? [row.images ? "Nothing unusual has shown." : "No recent image is counted yet."];
  const further = [
    classes && `Labels name what the model lacks: ${classes}.`,
    row.is_silent && "It has sent nothing for a day.",
  ];
  return [...sentences, ...further].filter(Boolean).join(" ");
}

function fillFigures(view, row) {
  const { images, accepted, flags, accuracy, accepted_errors: errors, max_error: budget } = row;
  const fill = (selector, parts) => view.querySelector(selector).append(...figure(parts));
  const isMeasured = row.accuracy_from === "labels";
  const usual = budget ? row.baseline_accepted : row.false_flag_rate;
  fill(".share-accepted", {
    title: budget ? "Accepted" : "Flagged",
    estimate: images ? { value: (accepted ?? flags) / images } : null,
    goal: usual,
    lines: [
      ...(images ? [`of ${counted(images, "image")}`, `since ${when(row.since)}`] : ["No recent images"]),
      ...(usual === null ? [] : [`Baseline: ${rounded(usual)}`]),
    ],
  });
  fill(".accuracy", {
    title: isMeasured ? "Accuracy" : "Estimated accuracy",
    estimate: accuracy,
    goal: row.baseline_accuracy,
    lines: [
      accuracy
        ? `${range(accuracy)}, by ${isMeasured ? counted(row.labels, "label") : "confidence"}`
        : "Needs more images, or labels",
      `Baseline: ${rounded(row.baseline_accuracy)}`,
    ],
  });
  const lack = images && !accepted ? "Nothing is accepted" : "Needs labels of accepted images";
  fill(".errors", {
    title: "Errors among accepted",
    estimate: errors,
    goal: budget,
    scale: errors && Math.min(1, Math.max(4 * budget, 1.2 * errors.high)),
    lines: budget ? [errors ? range(errors) : lack, `Budget: ${rounded(budget)}`] : ["No budget"],
  });
}

function fillStep(view, { kind, text, details, link, command }, key) {
  view.dataset.kind = kind;
  view.append(textElement("p", link ? "" : text));
  if (link) {
    const anchor = Object.assign(textElement("a", text, "primary"), { href: link });
    anchor.dataset.key = key;
    view.firstChild.append(anchor);
  }
  if (command) view.append(commandView(command, key));
  view.append(...details.map((detail) => textElement("p", detail, "muted")));
  return view;
}

function commandView(command, key) {
  const view = textElement("div", "", "command");
  const [code, button] = [textElement("code", command), textElement("button", "Copy")];
  button.dataset.key = key;
  button.onclick = () => {
    getSelection().selectAllChildren(code);
    // navigator.clipboard is missing on plain HTTP.
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    button.textContent = "Copied";
  };
  view.append(code, button);
  return view;
}

// An <img> cannot send the key, so the page fetches each picture once it comes into view.
const whenSeen = new IntersectionObserver((entries) => {
  for (const { target: image } of entries.filter((entry) => entry.isIntersecting)) {
    whenSeen.unobserve(image);
    preview(image.dataset.id).then(
      (file) => (image.src = URL.createObjectURL(file)),
      () => pictures.delete(image.dataset.id), // The next refresh tries again.
    );
  }
});

function picture(id) {
  const image = document.createElement("img");
  image.dataset.id = id;
  image.alt = "";
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  whenSeen.observe(image);
  return image;
}

onNewKey(refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
// A refresh would take away what the reader is selecting.
refresh().then(() => repeat(REFRESH_SECONDS, () => getSelection().isCollapsed && refresh()));
