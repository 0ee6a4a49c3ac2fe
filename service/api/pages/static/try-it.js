// The try-it page: takes images, and sends them one at a time to the chosen model.

import { listModels, predict, storeKey, storedKey } from "./api.js";
import { Card } from "./card.js";

const byId = (id) => document.getElementById(id);

let models = [];
let cards = [];
const waiting = new Set();
let isSending = false;

const chosenModel = () => models[byId("model").selectedIndex];

async function loadModels() {
  const previous = chosenModel()?.name;
  models = await listModels();
  const wanted = models.find(({ name }) => name === previous);
  byId("model").replaceChildren(
    ...models.map((model) => new Option(model.name, model.name, false, model === wanted)),
  );
  byId("model-choice").hidden = models.length < 2;
  byId("key-form").hidden = byId("problem").hidden = true;
  describeModel();
  if (!models.length) throw new Error("The server has no model to answer with.");
}

function describeModel() {
  const model = chosenModel();
  byId("about").textContent = model
    ? `${model.name}, version ${model.version}, ${model.classes.length} classes`
    : "";
}

function showProblem(error) {
  byId("problem").textContent = error.message;
  byId("problem").hidden = false;
  if (error.status === 401) askForKey();
}

function askForKey() {
  byId("key-form").hidden = false;
  byId("key").focus();
  byId("problem").textContent = "The server does not accept that key. Check it, and try again.";
  byId("problem").hidden = !storedKey();
}

function add(files) {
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

async function send(chosen) {
  for (const card of chosen) {
    card.showWaiting();
    waiting.add(card);
  }
  if (isSending) return;
  isSending = true;
  // Iterating a Set also visits what is added to it meanwhile.
  for (const card of waiting) {
    byId("status").textContent = `${waiting.size} to go…`;
    waiting.delete(card);
    const summary = await score(card);
    byId("status").textContent = cards.includes(card) ? `${card.file.name}: ${summary}` : "";
  }
  isSending = false;
}

async function score(card) {
  try {
    if (!models.length) await loadModels();
    const model = chosenModel();
    const result = await predict(model.name, card.file);
    // The model was swapped since the page loaded, and its false-flag rate may have changed.
    if (result.version !== model.version) await loadModels();
    if (!waiting.has(card)) card.showAnswer(result, chosenModel());
    return result.ood ? `${result.label}, flagged as unusual` : result.label;
  } catch (error) {
    if (error.status === 401) askForKey();
    if (!waiting.has(card)) card.showRefusal(error);
    return "not scored";
  }
}

byId("pick").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  if (target.files.length) add(target.files);
  target.value = ""; // so that the same file can be picked again
};
byId("model").onchange = () => {
  describeModel();
  send(cards);
};
byId("clear").onclick = () => {
  waiting.clear();
  for (const card of cards.splice(0)) card.remove();
  byId("status").textContent = "";
  byId("clear").hidden = true;
  byId("pick").focus();
};
byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  storeKey(byId("key").value.trim());
  try {
    await loadModels();
  } catch (error) {
    return showProblem(error);
  }
  byId("pick").focus();
  send(cards);
};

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

loadModels().catch(showProblem);
