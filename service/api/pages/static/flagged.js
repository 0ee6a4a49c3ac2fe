// The gallery of kept images.

import { deleteImages, exportImages, listImages, preview, summarise } from "./api.js";
import { byId, copyOf, saveFile, textElement, write } from "./elements.js";
import { filtersInAddress, filtersInWords, offerLists, showFilters } from "./filters.js";
import { hideProblem, onNewKey, showProblem } from "./problem.js";
import { deleteAfterAsking, follow, showStore } from "./store.js";
import * as words from "./words.js";

const PAGE = 20;
const NEVER = "1970-01-01T00:00:00Z";

let filters; // as in the address
let selection; // the filters up to the newest image at the start: all that is shown and acted on
let models;
// A page starts at a time, not at an offset, which every new or deleted image would move.
let shown;
let latest = 0; // so that a slow reply cannot replace a later one

async function open() {
  const state = await showStore();
  models = Object.keys(state.models);
  offerLists({}, state.models);
  filters = { kept_for: "flagged", ...filtersInAddress() };
  showFilters(filters, state.models);
  const [newest] = (await listImages({ ...filters, limit: 1 })).images;
  selection = { ...filters, until: newest?.time ?? NEVER };
  await show([selection.until]);
}

async function show(starts) {
  const turn = ++latest;
  const [counts, { total, images }] = await Promise.all([
    count(),
    listImages({ ...selection, until: starts.at(-1), limit: PAGE + 1 }),
  ]);
  if (turn !== latest) return;
  if (!images.length && starts.length > 1) return show(starts.slice(0, -1));
  shown = { starts, next: images[PAGE]?.time, counts };
  const [tiles, before] = [images.slice(0, PAGE).map(tile), Math.max(counts.total - total, 0)];
  byId("gallery").replaceChildren(...tiles);
  byId("status").textContent = tiles.length
    ? `${before + 1} to ${before + tiles.length} of ${before + total}`
    : "No stored image matches.";
  byId("newer").disabled = starts.length < 2;
  byId("older").disabled = !shown.next;
  byId("arrived").hidden = true;
  showActions(counts);
  hideProblem();
}

async function count() {
  const names = filters.model ? [filters.model] : models;
  const [{ total, labelled }, ...parts] = await Promise.all(
    [selection, ...(names.length > 1 ? names : []).map((model) => ({ ...selection, model }))].map(summarise),
  );
  const present = names.filter((_, at) => (parts[at]?.total ?? total) > 0);
  // Of the random sample, the server exports only what is labelled with a class.
  const isSample = filters.kept_for === "sample" && (filters.feedback || "given") === "given";
  const classless = isSample && (await summarise({ ...selection, feedback: "none_of_these" })).total;
  return { total, labelled, present, isSample, exported: isSample ? labelled - classless : total };
}

const areEqual = (counts, others) => JSON.stringify(counts) === JSON.stringify(others);

function showActions({ total, labelled, present, isSample, exported }) {
  byId("delete-all").disabled = !total;
  byId("export").disabled = !exported;
  byId("export").textContent = isSample
    ? `Export the ${exported} labelled with a class`
    : `Export ${words.counted(total, "image")}`;
  byId("export-rest").hidden = !isSample || labelled === total;
  byId("export-rest").textContent = `Export the ${total - labelled} unlabelled`;
  const isDone = labelled === total;
  // A sitting is of one model.
  const links = present.map((model) => {
    const which = present.length > 1 ? `those of ${model}` : "these";
    const link = textElement("a", isDone ? `Check the labels of ${which}` : `Label ${which}`);
    const feedback = filters.feedback || (isDone ? "given" : "missing");
    link.href = `review?${new URLSearchParams({ ...filters, model, feedback })}`;
    return link;
  });
  byId("label-these").replaceChildren(...links);
}

async function refresh() {
  if (!shown) return;
  const turn = latest;
  const [counts, all] = await Promise.all([count(), listImages({ ...filters, limit: 1 })]);
  if (turn !== latest) return;
  if (!areEqual(counts, shown.counts)) await show(shown.starts);
  const arrived = all.total - counts.total;
  byId("arrived").hidden = arrived <= 0;
  byId("arrived").textContent = `Show ${words.counted(arrived, "new image")}`;
}

// An export or a deletion is of what the page shows, or does not happen.
async function checkNothingChanged(outcome) {
  const seen = shown.counts; // A refresh may replace them while the server counts.
  if (areEqual(seen, await count())) return;
  await show(shown.starts);
  throw new Error(`${outcome}: these images or their labels have just changed. Look again first.`);
}

async function download(changes) {
  await checkNothingChanged("Nothing was exported");
  saveFile(await exportImages({ ...selection, ...changes }));
  hideProblem();
}

async function deleteAll() {
  const { total, labelled } = shown.counts;
  const images = total === 1 ? "this 1 image" : `all ${words.counted(total, "image")}`;
  const labels = labelled
    ? `This removes ${words.counted(labelled, "labelled image")}.`
    : "No label is lost.";
  if (!confirm(`Delete ${images} for good? ${labels}\n\n${filtersInWords(filters)}`)) return;
  await checkNothingChanged("Nothing was deleted");
  try {
    await deleteImages(selection, labelled);
  } finally {
    await Promise.all([show([selection.until]), showStore()]);
  }
}

function tile(entry) {
  const { id, time, source, result } = entry;
  const view = copyOf("tile");
  write(view, "strong", result.input ?? "No name");
  const label = words.labelInWords(entry);
  const by = entry.labelled_by ? `, by ${entry.labelled_by}` : "";
  const lines = [
    words.reasonsInWords(result),
    result.decision && `${words.DECISIONS[result.decision]}. ${words.reviewInWords(result)}`,
    `Guess: ${result.label}, ${words.percent(result.confidence)}`,
    `True label: ${label === null ? (entry.skipped ? "skipped" : "not given") : label + by}`,
    `OOD p-value: ${result.ood_p_value.toPrecision(2)}`,
    `Kept as: ${words.keptInWords(entry)}`,
    source ? `${result.model}, from ${source}` : result.model,
    new Date(time).toLocaleString(),
  ];
  write(view, "span", lines.filter(Boolean).join("\n"));
  const image = view.querySelector("img");
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  // An <img> cannot send the key. One that is gone shows its alt text.
  preview(id).then((file) => (image.src = URL.createObjectURL(file)), () => {});
  onClick(view.querySelector("button"), async () => {
    if (await deleteAfterAsking(id)) await Promise.all([show(shown.starts), showStore()]);
  });
  return view;
}

// One action of a button at a time, however often it is clicked.
function onClick(button, action) {
  button.onclick = async () => {
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    await action().catch(showProblem);
    button.ariaBusy = null;
  };
}

onClick(byId("newer"), () => show(shown.starts.slice(0, -1)));
onClick(byId("older"), () => show([...shown.starts, shown.next]));
onClick(byId("export"), () => download({}));
onClick(byId("export-rest"), () => download({ feedback: "missing" }));
onClick(byId("delete-all"), deleteAll);
byId("arrived").onclick = () => location.reload();
onNewKey(open);
open().catch(showProblem);
follow(refresh);
