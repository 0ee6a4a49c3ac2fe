// The gallery of flagged images. Names only ever go into textContent, so they stay text.

import { flaggedImage, listFlagged, storeKey } from "./api.js";
import { DECISIONS, reasonsInWords } from "./words.js";

const PAGE = 20;
const byId = (id) => document.getElementById(id);

let offset = 0;
let latest = 0; // so that a slow reply cannot replace a later one

async function show(start) {
  const turn = ++latest;
  const filters = ["model", "source"].map((name) => [name, byId(name).value.trim()]);
  const query = { ...Object.fromEntries(filters.filter(([, text]) => text)), limit: PAGE };
  try {
    const { total, images } = await listFlagged({ ...query, offset: start });
    if (turn !== latest) return;
    offset = start;
    byId("gallery").replaceChildren(...images.map(tile));
    byId("status").textContent = images.length
      ? `${offset + 1} to ${offset + images.length} of ${total}`
      : "No stored image matches.";
    byId("newer").disabled = !offset;
    byId("older").disabled = offset + PAGE >= total;
    byId("problem").hidden = byId("key-field").hidden = true;
  } catch (error) {
    byId("problem").textContent = error.message;
    byId("problem").hidden = false;
    byId("key-field").hidden = error.status !== 401;
  }
}

function tile({ id, time, source, true_label, result }) {
  const view = byId("tile").content.cloneNode(true);
  view.querySelector("strong").textContent = result.input ?? "No name";
  view.querySelector("span").textContent = [
    reasonsInWords(result),
    DECISIONS[result.decision],
    `Guess: ${result.label}, ${Math.round(100 * result.confidence)}%`,
    `True label: ${true_label ?? "not given"}`,
    `OOD p-value: ${result.ood_p_value.toPrecision(2)}`,
    source ? `${result.model}, from ${source}` : result.model,
    new Date(time).toLocaleString(),
  ]
    .filter(Boolean)
    .join("\n");
  const image = view.querySelector("img");
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  // An <img> cannot send the key. One that is gone, or is a TIFF, shows its alt text.
  flaggedImage(id).then((file) => (image.src = URL.createObjectURL(file)), () => {});
  return view;
}

document.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  if (!byId("key-field").hidden) storeKey(byId("key").value.trim());
  show(0);
};
byId("newer").onclick = () => show(Math.max(offset - PAGE, 0));
byId("older").onclick = () => show(offset + PAGE);

show(0);
