// One person's way through the images that match some filters. It knows no page.
// Waiting images come from the server's queue. Labelled or skipped ones come from its list.

import * as api from "./api.js";
import { labelInWords, labellerInWords } from "./words.js";

const AHEAD = 2; // The server holds them for this person, so the fewer the better.
const LISTED = 20;

const choiceOf = ({ true_label: label, true_class_index: class_index, none_of_these }) => {
  if (none_of_these) return { none_of_these };
  return class_index === null ? { label, new_class: true } : { label, class_index };
};

const says = (entry, { label, class_index, none_of_these }) =>
  none_of_these
    ? entry.none_of_these
    : entry.true_label === label && [undefined, entry.true_class_index].includes(class_index);

export class Sitting {
  upcoming = []; // The first is the current one.
  passed = []; // for undo: each has the entry as it was `before` and `after`
  conflict = null; // the choice that was refused, as the current image has another label by now
  remark = ""; // on what the last step did other than was asked
  remaining = 0; // by the queue's count
  #kept = new Set(); // ids that stay at the front, whatever the queue says
  #list; // where the list goes on, unless working from the queue

  constructor(filters, labeller) {
    Object.assign(this, { filters, labeller });
    if (filters.feedback !== "missing") this.#list = { until: filters.until, seen: new Set() };
  }

  get current() {
    return this.upcoming[0];
  }

  get isQueue() {
    return !this.#list;
  }

  rename(labeller) {
    this.labeller = labeller;
    for (const { id } of this.upcoming) this.#kept.add(id); // They are held under the old name.
  }

  // After each step. If it fails, the step still stands.
  async fetchMore() {
    if (this.#list) return this.#listMore();
    this.upcoming = this.upcoming.filter(({ id }) => this.#kept.has(id));
    if (this.upcoming.length >= AHEAD) return;
    const query = { ...this.filters, feedback: null, labeller: this.labeller, count: AHEAD };
    const { images, remaining } = await api.nextImages(query);
    this.upcoming.push(...images.filter(({ id }) => !this.#kept.has(id)));
    this.remaining = remaining;
  }

  async label(choice) {
    const before = this.current;
    const { after, found } = await this.#send(before, choice, this.labeller);
    if (after) return this.#pass({ before, after });
    if (!found) return this.leave("That image has left the store, so its label was not saved.");
    if (!says(found, choice)) return this.#showInstead(found, choice);
    // An earlier try got through, and only its reply was lost.
    if (found.labelled_by === this.labeller) return this.#pass({ before, after: found });
    this.leave(`That image already had the same label from ${labellerInWords(found)}.`);
  }

  async skip() {
    const entry = this.current;
    const isRecorded = this.isQueue && !entry.skipped && labelInWords(entry) === null;
    if (isRecorded) await api.skipImage(entry.id, this.labeller);
    this.#pass({ before: entry, after: entry, wasSkipped: true, isRecorded });
  }

  async undo() {
    const { before, after, wasSkipped, isRecorded } = this.passed.at(-1);
    if (isRecorded) await api.unskipImage(before.id, this.labeller);
    const now = wasSkipped ? await api.getImage(before.id) : await this.#restore(before, after);
    this.passed.pop();
    if (!now) return void (this.remark = "Not undone: that image has left the store.");
    const isChanged = labelInWords(now) !== labelInWords(before);
    const label = labelInWords(now);
    const deed = label === null ? "its label was taken back" : `${labellerInWords(now)} labelled it “${label}”`;
    if (isChanged && !wasSkipped) return void (this.remark = `Not undone, since ${deed} after you.`);
    this.upcoming = [now, ...this.upcoming.filter(({ id }) => id !== now.id)];
    this.#kept.add(now.id);
    this.conflict = null;
  }

  // Goes on, with nothing to undo.
  leave(remark = "") {
    this.#kept.delete(this.upcoming.shift().id);
    Object.assign(this, { remark, conflict: null });
  }

  #pass(step) {
    this.passed.push(step);
    this.leave();
  }

  #showInstead(entry, choice) {
    this.upcoming[0] = entry;
    this.#kept.add(entry.id);
    this.conflict = choice;
  }

  // Gives the image as it then is: with the earlier label, unless someone changed it meanwhile.
  async #restore(before, after) {
    if (labelInWords(before) !== null) {
      const sent = await this.#send(after, choiceOf(before), before.labelled_by ?? undefined);
      return sent.after ?? sent.found;
    }
    await api.takeLabelBack(after.id, after.labelled_at).catch(unlessConflict);
    return api.getImage(after.id);
  }

  // Gives the entry `after` the choice was stored, or else what was `found` in its place.
  async #send(entry, choice, labeller) {
    const feedback = { id: entry.id, ...choice, labeller, replaces: entry.labelled_at };
    const receipt = await api.giveLabel(feedback).catch(unlessConflict);
    if (receipt?.stored) {
      const { label: true_label, class_index: true_class_index, labelled_at } = receipt;
      const label = { true_label, true_class_index, none_of_these: true_label === null };
      return { after: { ...entry, ...label, labelled_at, labelled_by: labeller } };
    }
    const found = await api.getImage(entry.id);
    if (receipt && found?.labelled_at === entry.labelled_at) {
      throw new api.Refusal("The server's disk is slow or full. Try again in a moment.");
    }
    return { found };
  }

  async #listMore() {
    const list = this.#list;
    while (this.upcoming.length < AHEAD && !list.hasEnded) {
      const query = { ...this.filters, until: list.until, limit: LISTED };
      const { total, images } = await api.listImages(query);
      const fresh = images.filter(({ id }) => !list.seen.has(id));
      for (const { id } of fresh) list.seen.add(id);
      this.upcoming.push(...fresh);
      Object.assign(list, { until: images.at(-1)?.time, hasEnded: total <= LISTED || !fresh.length });
    }
  }
}

function unlessConflict(refusal) {
  if (refusal.code !== "label_conflict") throw refusal;
}
