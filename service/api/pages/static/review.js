// The review page: shows one kept image at a time, and takes its true label.

import * as api from "./api.js";
import { ClassSearch } from "./class-search.js";
import { byId, copyOf, saveFile, write } from "./elements.js";
import { filtersInAddress, filtersInWords, offerLists, showFilters } from "./filters.js";
import { hideProblem, onNewKey, showProblem } from "./problem.js";
import { Sitting } from "./sitting.js";
import { deleteAfterAsking, follow, showStore } from "./store.js";
import * as words from "./words.js";

const ALTERNATIVES = 4;
const GLANCE_MS = 250; // No one knows a picture sooner, so an earlier key was meant for the last.
const STORED_NAME = "laplace-serve-labeller";

const search = new ClassSearch(chooseFound);
let sitting;
let model; // as it serves now, if it does
let newClasses; // that labels named before this sitting, and the model lacks
let pictures = new Map(); // by id, those of the current image and the next
let onScreen; // the id of the image whose picture shows
let hasDigitKeys = false;
let isBusy = false;
let undosWaiting = 0;
let counting = 0; // so that a slow reply cannot replace a later one

async function open() {
  const [models, state] = await Promise.all([api.listModels(), showStore()]);
  offerLists({}, state.models);
  const filters = filtersInAddress();
  // One model at a time: neither classes nor accuracies may be mixed.
  const name = (filters.model ??= likeliestModel(models, state.models, filters.source));
  if (!name) throw new Error("The server has no model, and has kept no image.");
  filters.kept_for ??= state.sample_rate > 0 ? "sample" : "any";
  filters.feedback ??= "missing";
  showFilters(filters, state.models);
  byId("model").options[0].disabled = true;
  byId("selection").textContent = filtersInWords({ ...filters, feedback: "" });
  model = models.find((each) => each.name === name);
  newClasses = await api.listNewClasses(name);
  hasDigitKeys = true;
  sitting = new Sitting(filters, labeller());
  byId("selected").hidden = false;
  await step(() => {});
}

function likeliestModel(serving, stored, source) {
  const usual = serving.filter((each) => each.default).map(({ name }) => name);
  const has = (name) => stored[name]?.some((each) => [undefined, each].includes(source));
  return [...usual, ...Object.keys(stored)].find(has) ?? usual[0] ?? serving[0]?.name;
}

// Someone who gives no name still needs one, to get other images than the next person.
function labeller() {
  const guest = `guest-${crypto.getRandomValues(new Uint16Array(1))[0]}`;
  const name = byId("labeller").value.trim() || localStorage.getItem(STORED_NAME) || guest;
  localStorage.setItem(STORED_NAME, name);
  return (byId("labeller").value = name);
}

// Commands count only between steps, so that no image is labelled before it has been seen.
// What is typed meanwhile stays in the search field.
async function step(action, failure = "") {
  if (isBusy) return;
  setBusy(true);
  const typed = search.close();
  if (!document.activeElement.closest("form")) document.activeElement.blur(); // Enter is the guess's.
  sitting.remark = "";
  try {
    await action();
    hideProblem();
  } catch (error) {
    showProblem(error, failure);
    search.reopen(typed); // So Enter tries the same class again, and not the guess.
    undosWaiting = 0;
    return setBusy(false);
  }
  const hasFailed = await sitting.fetchMore().then(() => false, (error) => showProblem(error) ?? true);
  await show(hasFailed);
  setBusy(false);
  if (undosWaiting) undo(--undosWaiting);
}

function setBusy(value) {
  isBusy = value;
  byId("selected").setAttribute("aria-busy", value);
}

function label(choice) {
  if (!sitting.current || sitting.current.id !== onScreen || sitting.conflict) return;
  step(() => sitting.label(choice), `“${choice.label ?? "None of these"}” was not saved.`);
}

function undo() {
  if (isBusy) undosWaiting++;
  else if (sitting.passed.length) step(() => sitting.undo(), "Not undone.");
  else undosWaiting = 0;
}

function chooseFound({ label: name, class_index, isShared }) {
  if (class_index === undefined) return label({ label: name, new_class: true });
  // An earlier version may have had its classes in another order, so the name decides.
  const isSameVersion = sitting.current?.result.version === model.version;
  label(isSameVersion || isShared ? { label: name, class_index } : { label: name });
}

async function show(hasFailed) {
  const [entry, earlier] = [sitting.current, onScreen];
  offerClasses();
  showCounts().catch(() => (byId("progress-text").textContent = "The counts cannot be had just now."));
  if (entry) await showPicture();
  else onScreen = undefined;
  byId("task").hidden = !entry;
  byId("end").hidden = Boolean(entry);
  byId("skip").disabled = byId("delete").disabled = !entry;
  byId("end-note").textContent = hasFailed ? "The next image did not arrive." : endInWords();
  byId("remark").textContent = sitting.remark;
  byId("remark").hidden = !sitting.remark;
  const last = sitting.passed.at(-1);
  const outcome = last?.wasSkipped ? "skipped" : last && words.labelInWords(last.after);
  byId("status").textContent = last ? `Last image: ${outcome}` : "";
  byId("undo").ariaDisabled = !last;
  if (!entry) return;
  showAnswer(entry);
  if (onScreen === earlier) return;
  byId("picture").scrollIntoView({ block: "nearest" });
  await new Promise((resolve) => setTimeout(resolve, GLANCE_MS));
}

function endInWords() {
  if (!sitting.isQueue) return "No image is left here.";
  const held = words.counted(sitting.remaining, "image is", "images are");
  const rest = sitting.remaining ? `${held} held for other people.` : "";
  return `No image is waiting for you. ${rest} New ones appear as they arrive.`;
}

// From the labels that stand, so that undoing a misspelt class takes it off the list.
function offerClasses() {
  const added = sitting.passed.map(({ after }) => after).filter((e) => e.true_class_index === null);
  const known = model?.classes ?? [];
  const names = new Set([...newClasses, ...added.map(({ true_label }) => true_label)]);
  search.offer(known, [...names].filter((name) => name !== null && !known.includes(name)));
  // Where a digit could be meant as part of a name, it is never a command.
  const guesses = sitting.upcoming.flatMap(({ result }) => [result, ...result.top]);
  const all = [...known, ...names, ...guesses.map((each) => each.label)];
  hasDigitKeys &&= !all.some((name) => /\d/.test(name));
  setKey(byId("none"), hasDigitKeys ? "0" : "?");
}

async function showPicture() {
  const fetched = (id) => pictures.get(id) ?? api.preview(id).catch((refusal) => refusal);
  pictures = new Map(sitting.upcoming.slice(0, 2).map(({ id }) => [id, fetched(id)]));
  const [image, { id }] = [byId("picture"), sitting.current];
  if (id === onScreen) return;
  let file = await pictures.get(id);
  if (file instanceof Error) file = await api.preview(id).catch((refusal) => refusal);
  URL.revokeObjectURL(image.src);
  if (!(file instanceof Error)) {
    image.src = URL.createObjectURL(file);
    await image.decode().catch(() => (file = new Error("It arrived damaged.")));
  }
  image.hidden = file instanceof Error;
  onScreen = image.hidden ? undefined : id;
  if (image.hidden) pictures.delete(id);
  byId("no-picture").hidden = !image.hidden;
  write(byId("no-picture"), "span", `The picture cannot be shown. ${file.message}`);
}

function showAnswer(entry) {
  const { result, source, time } = entry;
  const facts = [result.input, source, new Date(time).toLocaleString(), words.keptInWords(entry)];
  byId("caption").textContent = facts.filter(Boolean).join(" · ");
  const given = words.labelInWords(entry);
  const labelled = `Labelled “${given}” by ${words.labellerInWords(entry)}`;
  const remarks = [words.reasonsInWords(result), words.reviewInWords(result)];
  byId("reasons").textContent = remarks.filter(Boolean).join(" ");
  byId("reasons").hidden = !byId("reasons").textContent;
  byId("given").textContent = `${labelled}. A choice replaces that, and Skip keeps it.`;
  byId("given").hidden = given === null;
  byId("conflict").hidden = !sitting.conflict;
  byId("choices").hidden = Boolean(sitting.conflict);
  byId("choices").inert = !onScreen;
  if (sitting.conflict) {
    const mine = sitting.conflict.label ?? "none of these";
    const change = given === null ? "Its label was taken back" : labelled;
    write(byId("conflict"), "p", `${change} while you looked. Your “${mine}” is not saved.`);
    byId("keep").textContent = given === null ? "Leave it" : `Keep “${given}”`;
    byId("replace").textContent = `Save “${mine}” instead`;
  }
  const guess = { ...result, probability: result.confidence };
  byId("guess").replaceChildren(choiceButton(guess, "Enter"));
  // A caller may have asked for no top classes.
  const likely = result.top.length > 1 ? result.top : result.prediction_set.map((label) => ({ label }));
  const others = likely.filter(({ label, class_index }) =>
    class_index === undefined ? label !== result.label : class_index !== result.class_index,
  );
  const button = (each, at) => choiceButton(each, hasDigitKeys ? `${at + 1}` : "");
  byId("likely").replaceChildren(...others.slice(0, ALTERNATIVES).map(button));
}

function choiceButton({ label: name, class_index, probability }, key) {
  const button = copyOf("choice").firstElementChild;
  setKey(button, key);
  write(button, ".name", name);
  write(button, ".share", probability === undefined ? "" : words.percent(probability));
  button.onclick = () => label({ label: name, class_index });
  return button;
}

function setKey(button, key) {
  button.setAttribute("aria-keyshortcuts", key);
  write(button, "kbd", key);
}

async function showCounts() {
  const turn = ++counting;
  const { model, version, source, feedback, kept_for, ...picks } = sitting.filters;
  const isSample = kept_for === "sample" && !Object.keys(picks).length;
  const skipped = { ...sitting.filters, feedback: "skipped" };
  const [{ sample, ...chosen }, left] = await Promise.all([
    api.summarise({ ...sitting.filters, feedback: null }),
    sitting.current ? undefined : api.summarise(skipped),
  ]);
  if (turn !== counting) return;
  byId("revisit").hidden = !left?.total;
  byId("revisit").textContent = `Go through ${words.counted(left?.total ?? 0, "skipped image")}`;
  byId("revisit").search = new URLSearchParams(skipped);
  Object.assign(byId("progress"), { max: chosen.total || 1, value: chosen.labelled });
  byId("progress-text").textContent = `${chosen.labelled} of ${chosen.total} labelled`;
  byId("sample-accuracy").textContent = words.rangeInWords(sample.accuracy);
  byId("sample-errors").textContent = words.rangeInWords(sample.accepted_errors);
  byId("sample-note").textContent = [
    `From ${words.counted(sample.labelled, "label")} on images that the server drew, with 95% intervals.`,
    !(version || picks.since || picks.until) && "Only the last week counts, and nothing from before a source changed or was updated.",
    sample.skipped && `${words.counted(sample.skipped, "skipped or deleted image")} could be anything, which widens them.`,
    !isSample && feedback === "missing" && "Labels that you give under these filters teach the model, but do not count here.",
  ].filter(Boolean).join(" ");
  byId("export").textContent = `Export the labelled ${kept_for === "sample" ? "sample" : "images"}`;
  byId("export").disabled = !chosen.labelled;
}

async function download(changes) {
  saveFile(await api.exportImages({ ...sitting.filters, ...changes }));
  hideProblem();
}

byId("none").onclick = () => label({ none_of_these: true });
byId("keep").onclick = () => step(() => sitting.leave());
byId("replace").onclick = () => step(() => sitting.label(sitting.conflict), "Not saved.");
byId("skip").onclick = () => step(() => sitting.skip(), "Not skipped.");
byId("undo").onclick = undo;
byId("delete").onclick = () =>
  step(async () => (await deleteAfterAsking(sitting.current.id)) && sitting.leave(), "Not deleted.");
byId("again").onclick = byId("picture-again").onclick = () => step(() => {});
// Of the sample, the server exports only labelled images, and vouches for them only if unfiltered.
byId("export").onclick = () =>
  download({ feedback: sitting.filters.kept_for === "sample" ? null : "given" }).catch(showProblem);
byId("export-outliers").onclick = () =>
  download({ kept_for: "any", feedback: "none_of_these" }).catch(showProblem);
byId("labeller").onchange = () => sitting?.rename(labeller());
byId("who").onsubmit = (event) => {
  event.preventDefault();
  byId("labeller").blur();
};

// The second click of a double click would land on an image that no one has seen.
byId("selected").addEventListener(
  "click",
  (event) => {
    if (event.detail > 1) event.stopPropagation();
  },
  { capture: true },
);

// After a click, Enter must confirm the next guess, and not press that button again.
document.addEventListener(
  "click",
  ({ detail, target }) => detail && target.closest("button, summary")?.blur(),
  { capture: true },
);

// No letter is a command, so typing a class's name can never label an image by accident.
document.onkeydown = (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.closest("form, input")) return;
  if (byId("selected").inert || (key === "Enter" && target.closest("a, button, summary"))) return;
  const buttons = [...document.querySelectorAll("[aria-keyshortcuts]")];
  const button = buttons.find((each) => each.getAttribute("aria-keyshortcuts") === key);
  if (button?.offsetParent) {
    event.preventDefault();
    if (!event.repeat) button.click();
  } else if (/^\S$/u.test(key) || key === "Dead" || key === "Process") {
    if (key === "/") event.preventDefault();
    byId("search").focus();
  }
};

onNewKey(open);
open().catch(showProblem);
follow(async () => {
  if (!sitting || isBusy) return;
  await (sitting.isQueue && !sitting.current ? step(() => {}) : showCounts());
});
