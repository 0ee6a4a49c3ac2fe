// The gallery of kept images.

import { deleteImage, deleteImages, exportImages, listImages, preview } from "./api.js";
import { byId, copyOf, saveFile, write } from "./elements.js";
import { filtersInAddress, showFilters } from "./filters.js";
import { hideProblem, onNewKey, showProblem } from "./problem.js";
import {
  DECISIONS,
  SAMPLE_WARNING,
  keptInWords,
  labelInWords,
  reasonsInWords,
  reviewInWords,
} from "./words.js";

const PAGE = 20;
const filters = { kept_for: "flagged", ...filtersInAddress() };

// A page starts at a time, not at an offset, which every new or deleted image would move.
let shown = { starts: [filters.until] };
let latest = 0; // so that a slow reply cannot replace a later one

async function show(starts) {
  const turn = ++latest;
  const [all, { total, images }] = await Promise.all([
    listImages({ ...filters, limit: 1 }),
    listImages({ ...filters, until: starts.at(-1), limit: PAGE + 1 }),
  ]);
  if (turn !== latest) return;
  if (!images.length && starts.length > 1) return show(starts.slice(0, -1));
  shown = { starts, next: images[PAGE]?.time, total: all.total, newest: all.images[0]?.time };
  const [tiles, before] = [images.slice(0, PAGE).map(tile), Math.max(all.total - total, 0)];
  byId("gallery").replaceChildren(...tiles);
  byId("status").textContent = tiles.length
    ? `${before + 1} to ${before + tiles.length} of ${before + total}`
    : "No stored image matches.";
  byId("newer").disabled = starts.length < 2;
  byId("older").disabled = !shown.next;
  byId("export").disabled = byId("delete-all").disabled = !shown.newest;
  hideProblem();
}

function tile(entry) {
  const { id, time, source, result } = entry;
  const view = copyOf("tile");
  write(view, "strong", result.input ?? "No name");
  const lines = [
    reasonsInWords(result),
    result.decision && `${DECISIONS[result.decision]}. ${reviewInWords(result)}`,
    `Guess: ${result.label}, ${Math.round(100 * result.confidence)}%`,
    `True label: ${labelInWords(entry) ?? "not given"}`,
    `OOD p-value: ${result.ood_p_value.toPrecision(2)}`,
    `Kept as: ${keptInWords(entry)}`,
    source ? `${result.model}, from ${source}` : result.model,
    new Date(time).toLocaleString(),
  ];
  write(view, "span", lines.filter(Boolean).join("\n"));
  const image = view.querySelector("img");
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  // An <img> cannot send the key. One that is gone shows its alt text.
  preview(id).then((file) => (image.src = URL.createObjectURL(file)), () => {});
  onClick(view.querySelector("button"), async () => {
    const warning = entry.kept_for.includes("sample") ? SAMPLE_WARNING : "";
    if (!confirm(`Delete this image for good? ${warning}`)) return;
    await deleteImage(id);
    await show(shown.starts);
  });
  return view;
}

function onClick(button, action) {
  button.onclick = () => action().catch(showProblem);
}

onClick(byId("newer"), () => show(shown.starts.slice(0, -1)));
onClick(byId("older"), () => show([...shown.starts, shown.next]));
onClick(byId("export"), async () => saveFile(await exportImages(filters)));
onClick(byId("delete-all"), async () => {
  if (!confirm(`Delete all ${shown.total} matching images for good, with their labels?`)) return;
  await deleteImages({ ...filters, until: shown.newest }); // and none that came since
  await show([filters.until]);
});
onNewKey(() => show(shown.starts));

showFilters(filters);
byId("label-these").search = location.search;
show(shown.starts).catch(showProblem);
