// The review page: shows one kept image at a time, and takes its true label.

import { exportImages, listImages, listModels, listNewClasses, preview } from "./api.js";
import { ClassSearch } from "./class-search.js";
import { byId, copyOf, saveFile, write } from "./elements.js";
import { filtersInAddress, showFilters } from "./filters.js";
import { hideProblem, onNewKey, showProblem } from "./problem.js";
import { AHEAD, Sitting } from "./sitting.js";
import * as words from "./words.js";

const ALTERNATIVES = 4;
const ENOUGH_LABELLED = 0.8; // Below it, the labelled images may have been picked.

const search = new ClassSearch(chooseFound);
let sitting;
let model; // as it serves now, if it does
let newClasses; // that labels named before this sitting, and the model lacks
let pictures = new Map(); // by id, those of the current image and the next few
let isBusy = false;

async function open() {
  const [models, filters] = [await listModels(), filtersInAddress()];
  const newest = async (more) => {
    const query = { ...filters, kept_for: "any", feedback: null, ...more, limit: 1 };
    return (await listImages(query)).images[0];
  };
  // One model at a time: neither classes nor accuracies may be mixed.
  filters.model ||= models.find((each) => each.default)?.name ?? (await newest())?.result.model ?? "";
  filters.kept_for ||= (await newest({ kept_for: "sample" })) ? "sample" : "any";
  filters.feedback ??= "missing";
  showFilters(filters);
  model = models.find(({ name }) => name === filters.model);
  newClasses = await listNewClasses(filters.model);
  const until = (await newest())?.time ?? (filters.until || "1970-01-01T00:00:00Z");
  sitting = await Sitting.open({ ...filters, until });
  const kind = byId("filters").elements.kept_for.selectedOptions[0].text;
  byId("selection").textContent = [kind, filters.model, filters.source].filter(Boolean).join(" · ");
  byId("sitting").hidden = false;
  hideProblem();
  await show();
}

// Keys count only between steps, so that no image is labelled before it has been seen.
async function step(action) {
  if (isBusy) return;
  isBusy = true;
  byId("sitting").setAttribute("aria-busy", true);
  try {
    await action();
    hideProblem();
    search.close();
    await show();
  } catch (error) {
    showProblem(error);
  }
  isBusy = false;
  byId("sitting").setAttribute("aria-busy", false);
}

const label = (choice) => step(() => sitting.label(choice));

function chooseFound({ label: name, class_index, isShared }) {
  if (class_index === undefined) return label({ label: name, new_class: true });
  // An earlier version may have had its classes in another order, so the name decides.
  const isSameVersion = sitting.current.result.version === model.version;
  label(isSameVersion || isShared ? { label: name, class_index } : { label: name });
}

async function show() {
  const entry = sitting.current;
  offerClasses();
  if (entry) await showPicture();
  byId("task").hidden = !entry;
  byId("end").hidden = Boolean(entry);
  byId("skip").disabled = byId("delete").disabled = !entry;
  byId("undo").disabled = !sitting.passed.length;
  byId("end-note").textContent = sitting.skipped
    ? `That was the last image. You skipped ${sitting.skipped}.`
    : "No image is left to label here.";
  if (entry) showAnswer(entry);
  showCounts();
  const last = sitting.passed.at(-1);
  const outcome = last?.wasSkipped ? "skipped" : last && words.labelInWords(last.after);
  byId("status").textContent = last ? `Last image: ${outcome}` : "";
}

// From the labels that stand, so that undoing a misspelt class takes it off the list.
function offerClasses() {
  const added = sitting.passed.map(({ after }) => after).filter((e) => e.true_class_index === null);
  const known = model?.classes ?? [];
  const names = new Set([...newClasses, ...added.map(({ true_label }) => true_label)]);
  search.offer(known, [...names].filter((name) => name !== null && !known.includes(name)));
}

async function showPicture() {
  const fetched = (id) => pictures.get(id) ?? preview(id).catch((refusal) => refusal);
  pictures = new Map(sitting.upcoming.slice(0, AHEAD).map(({ id }) => [id, fetched(id)]));
  const [image, { id }] = [byId("picture"), sitting.current];
  let file = await pictures.get(id);
  if (file instanceof Error) file = await preview(id).catch((refusal) => refusal);
  URL.revokeObjectURL(image.src);
  image.hidden = file instanceof Error;
  byId("no-picture").hidden = !image.hidden;
  byId("no-picture").textContent = file.message ?? "";
  if (image.hidden) return;
  image.src = URL.createObjectURL(file);
  await image.decode().catch(() => {});
}

function showAnswer(entry) {
  const { result, source, time } = entry;
  const facts = [result.input, source, new Date(time).toLocaleString(), words.keptInWords(entry)];
  byId("caption").textContent = facts.filter(Boolean).join(" · ");
  const given = words.labelInWords(entry);
  const remarks = [
    words.reasonsInWords(result),
    words.reviewInWords(result),
    given !== null && `Labelled as: ${given}`,
  ];
  byId("reasons").textContent = remarks.filter(Boolean).join(" ");
  byId("reasons").hidden = !byId("reasons").textContent;
  const guess = { ...result, probability: result.confidence };
  byId("guess").replaceChildren(choiceButton(guess, "Enter"));
  // A caller may have asked for no top classes.
  const likely = result.top.length > 1 ? result.top : result.prediction_set.map((label) => ({ label }));
  const others = likely.filter(({ label, class_index }) =>
    class_index === undefined ? label !== result.label : class_index !== result.class_index,
  );
  const buttons = others.slice(0, ALTERNATIVES).map((each, at) => choiceButton(each, `${at + 1}`));
  byId("likely").replaceChildren(...buttons);
}

function choiceButton({ label: name, class_index, probability }, key) {
  const button = copyOf("choice").firstElementChild;
  button.setAttribute("aria-keyshortcuts", key);
  write(button, "kbd", key);
  write(button, ".name", name);
  write(button, ".share", probability === undefined ? "" : words.percent(probability));
  button.onclick = () => label({ label: name, class_index });
  return button;
}

function showCounts() {
  const { sample, any, [sitting.filters.kept_for]: chosen } = sitting.counts;
  Object.assign(byId("progress"), { max: chosen.total || 1, value: chosen.labelled });
  byId("progress-text").textContent = `${chosen.labelled} of ${chosen.total} labelled`;
  const accuracy = ({ correct, labelled }) =>
    labelled ? `${Math.round((100 * correct) / labelled)}% (${correct} of ${labelled})` : "no labels";
  byId("sample-accuracy").textContent = sample.total ? accuracy(sample) : "no sample";
  byId("all-accuracy").textContent = accuracy(any);
  byId("too-few").hidden = !sample.labelled || sample.labelled >= ENOUGH_LABELLED * sample.total;
  byId("export").textContent = chosen === sample ? "Export the labelled sample" : "Export these images";
}

async function download(changes) {
  saveFile(await exportImages({ ...sitting.filters, ...changes }));
  hideProblem();
}

byId("none").onclick = () => label({ none_of_these: true });
byId("skip").onclick = () => step(() => sitting.skip());
byId("undo").onclick = () => step(() => sitting.undo());
byId("delete").onclick = () => {
  const warning = sitting.current.kept_for.includes("sample") ? words.SAMPLE_WARNING : "";
  if (confirm(`Delete this image for good? ${warning}`)) step(() => sitting.delete());
};
byId("again").onclick = () => location.reload();
byId("export").onclick = () => download({ feedback: null }).catch(showProblem);
byId("export-outliers").onclick = () =>
  download({ kept_for: "any", feedback: "none_of_these" }).catch(showProblem);

// After a click, Enter must confirm the next guess, and not press that button again.
document.onclick = ({ detail, target }) => {
  if (detail) target.closest("button, summary")?.blur();
};

// No letter is a command, so typing a class's name can never label an image by accident.
document.onkeydown = (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.closest("form, input")) return;
  if (key === "Enter" && target.closest("a, button, summary")) return;
  const buttons = [...document.querySelectorAll("[aria-keyshortcuts]")];
  const button = buttons.find((each) => each.getAttribute("aria-keyshortcuts") === key);
  if (button?.offsetParent) {
    event.preventDefault();
    if (!event.repeat) button.click();
  } else if (/^[\p{L}/]$/u.test(key) && !isBusy) {
    if (key === "/") event.preventDefault();
    byId("search").focus();
  }
};

onNewKey(open);
showFilters(filtersInAddress());
open().catch(showProblem);
