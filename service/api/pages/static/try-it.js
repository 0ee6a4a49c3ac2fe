// The try-it page: takes images, and sends a few at a time to the chosen model.

import { listModels, predict } from "./api.js";
import { Card } from "./card.js";
import { byId } from "./elements.js";
import { hideProblem, onNewKey, repeat, showProblem } from "./problem.js";
import { counted, versionInWords } from "./words.js";

const AT_ONCE = 4; // So one that hangs holds no other up. A browser opens six connections.
const FOLLOW_SECONDS = 5;

let models = [];
let picked; // the name of the model that the reader chose, if any
let cards = [];
const waiting = new Set();
const sending = new Map(); // each card's AbortController

const chosenModel = () =>
  models.find(({ name }) => name === picked) ?? models.find((model) => model.default) ?? models[0];

async function loadModels() {
  models = await listModels();
  const [menu, names] = [byId("model"), models.map(({ name }) => name)];
  // Only on a change, which would close an open menu.
  if (names.join("\n") !== [...menu.options].map(({ value }) => value).join("\n")) {
    menu.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  if (menu.value !== chosenModel()?.name) menu.value = chosenModel()?.name;
  byId("model-choice").hidden = models.length < 2;
  hideProblem();
  describeModel();
  if (!models.length) throw new Error("The server has no model to answer with.");
}

const followModels = () => loadModels().then(sendOutdated, showProblem);

function sendOutdated() {
  const current = versionInWords(chosenModel().name, chosenModel().version);
  const outdated = cards.filter(({ answeredBy }) => answeredBy && answeredBy !== current);
  if (outdated.length) send(outdated);
}

function describeModel() {
  const model = chosenModel();
  byId("about").textContent = model
    ? `${versionInWords(model.name, model.version)}, ${counted(model.classes.length, "class", "classes")}`
    : "";
}

function add(files) {
  scrollTo({ top: 0 }); // where the new cards and the status are
  if (!files.length) {
    byId("status").textContent = "That held no image file. Save or copy the image itself.";
    return;
  }
  const added = [...files].map((file) => new Card(file, (card) => send([card])));
  cards = [...added, ...cards];
  byId("cards").prepend(...added.map((card) => card.element));
  byId("clear").hidden = false;
  send(added);
}

function send(chosen) {
  for (const card of chosen) {
    stop(card);
    card.showWaiting();
    waiting.add(card);
  }
  sendNext();
}

function stop(card) {
  waiting.delete(card);
  sending.get(card)?.abort();
  sending.delete(card);
}

function sendNext(summary = "") {
  for (const card of [...waiting].slice(0, AT_ONCE - sending.size)) {
    waiting.delete(card);
    score(card);
  }
  const left = waiting.size + sending.size;
  byId("status").textContent = left ? `${left} to go…` : summary;
}

async function score(card) {
  const request = new AbortController();
  sending.set(card, request);
  let summary = "not scored";
  try {
    const [result, model] = await answer(card.file, request.signal);
    if (request.signal.aborted) return;
    card.showAnswer(result, model);
    summary = result.ood ? `${result.label}, flagged as unusual` : result.label;
  } catch (error) {
    if (request.signal.aborted) return;
    if (error.status === 401) showProblem(error);
    card.showRefusal(error);
  }
  sending.delete(card);
  sendNext(`${card.file.name}: ${summary}`);
}

async function answer(file, signal) {
  if (!models.length) await loadModels();
  const model = chosenModel();
  const result = await predict(model.name, file, signal);
  // The model was just swapped, and its false-flag rate may have changed.
  if (result.version !== model.version) await loadModels();
  return [result, models.find(({ name }) => name === model.name) ?? model];
}

byId("pick").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  if (target.files.length) add(target.files);
  target.value = ""; // so that the same file can be picked again
};
byId("model").onchange = () => {
  picked = byId("model").value;
  describeModel();
  send(cards);
};
byId("clear").onclick = () => {
  cards.forEach(stop);
  for (const card of cards.splice(0)) card.remove();
  byId("status").textContent = "";
  byId("clear").hidden = true;
  byId("pick").focus();
};
onNewKey(async () => {
  await loadModels();
  byId("pick").focus();
  send(cards);
});

document.onpaste = ({ target, clipboardData }) => {
  if (target !== byId("key")) add(clipboardData.files);
};
document.ondragover = (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
};
document.ondragleave = () => byId("drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  byId("drop").classList.remove("over");
  add(event.dataTransfer.files);
};

followModels().then(() => repeat(FOLLOW_SECONDS, followModels));
