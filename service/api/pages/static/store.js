// What the pages share: the store's notices, and deleting one image.

import { deleteImage, getImage, storeState } from "./api.js";
import { byId, textElement } from "./elements.js";
import { repeat } from "./problem.js";
import { counted, durationInWords, labelInWords, labellerInWords } from "./words.js";

const FOLLOW_SECONDS = 10;

export async function showStore() {
  const state = await storeState();
  byId("store").replaceChildren(...storeNotices(state));
  return state;
}

export function storeNotices({ is_full, write_error, label_retention, set_aside }) {
  const notices = [
    write_error && `The server cannot write to its disk (${write_error}). Tell whoever runs it.`,
    is_full &&
      !write_error &&
      "The store is full of labelled images, and keeps no new ones. Export and delete some " +
        "in the gallery, or have the server's limits raised.",
    label_retention !== null &&
      `This server deletes labelled images after ${durationInWords(label_retention)}, with ` +
        "their labels. Export them before then.",
    set_aside > 0 &&
      `${counted(set_aside, "stored image")} could not be read, and ` +
        `${set_aside === 1 ? "is" : "are"} set aside on the server's disk.`,
  ].filter(Boolean);
  return notices.map((text) => textElement("p", text, "notice warning"));
}

// Other people and new traffic change the store. A failure is left for the next round.
export const follow = (refresh) =>
  repeat(FOLLOW_SECONDS, () => Promise.all([showStore(), refresh()]).catch(() => {}));

// Asks again if someone labels the image while the question is open. True if the image is gone.
export async function deleteAfterAsking(id) {
  let entry = await getImage(id);
  while (entry) {
    const label = labelInWords(entry);
    const question = [
      "Delete this image for good?",
      label !== null && `Its label “${label}”, by ${labellerInWords(entry)}, goes with it.`,
      entry.kept_for.includes("sample") &&
        "It is in the random sample, so the measured accuracy becomes less certain.",
    ];
    if (!confirm(question.filter(Boolean).join(" "))) return false;
    const now = await getImage(id);
    if (now?.labelled_at === entry.labelled_at) break;
    entry = now;
  }
  await deleteImage(id, entry?.labelled_at ? 1 : 0);
  return true;
}
