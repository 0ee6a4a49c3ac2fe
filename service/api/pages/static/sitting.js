// One person's way through the images that match some filters, from the newest. It knows no page.

import * as api from "./api.js";

const FETCHED = 20;
export const AHEAD = 3; // images that are at hand, the current one included

const isLabelled = (entry) => entry.none_of_these || entry.true_label !== null;
const classOf = ({ true_label: label, true_class_index: class_index }) =>
  class_index === null ? { label, new_class: true } : { label, class_index };

export class Sitting {
  upcoming = []; // the first is the current one
  passed = []; // each with the entry as it was before, for undo
  #seen = new Set();
  #until; // where the next fetch starts, or null at the end

  // `filters.until` is set, so new traffic changes neither the counts nor the export.
  static async open(filters) {
    const sitting = Object.assign(new Sitting(), { filters });
    sitting.#until = filters.until;
    const count = (kept_for) => api.summarise({ ...filters, kept_for, feedback: null });
    const kinds = [...new Set([filters.kept_for, "sample", "any"])];
    const [counts] = await Promise.all([Promise.all(kinds.map(count)), sitting.#fetchMore()]);
    sitting.counts = Object.fromEntries(kinds.map((kind, at) => [kind, counts[at]]));
    return sitting;
  }

  get current() {
    return this.upcoming[0];
  }

  get skipped() {
    return this.passed.filter(({ wasSkipped }) => wasSkipped).length;
  }

  async label(choice) {
    const before = this.current;
    await this.#fetchMore();
    const after = await this.#send(before, choice);
    this.#recount(before, after);
    this.upcoming.shift();
    this.passed.push({ before, after });
  }

  async skip() {
    await this.#fetchMore();
    const entry = this.upcoming.shift();
    this.passed.push({ before: entry, after: entry, wasSkipped: true });
  }

  async undo() {
    const { before, after, wasSkipped } = this.passed.at(-1);
    if (!wasSkipped) {
      if (!isLabelled(before)) await api.takeLabelBack(before.id);
      else if (before.none_of_these) await this.#send(after, { none_of_these: true });
      else await this.#send(after, classOf(before));
    }
    this.#recount(after, before);
    this.passed.pop();
    this.upcoming.unshift(before);
  }

  async delete() {
    await this.#fetchMore();
    await api.deleteImage(this.current.id);
    this.#count(this.upcoming.shift(), -1);
  }

  async #send(entry, choice) {
    const receipt = await api.giveLabel({ id: entry.id, ...choice });
    if (!receipt.stored) {
      throw new api.Refusal(
        "The label was not stored: the image has left the store, or the disk is slow. " +
          "Try again, or skip the image.",
      );
    }
    const { label: true_label, class_index: true_class_index } = receipt;
    return { ...entry, true_label, true_class_index, none_of_these: true_label === null };
  }

  // Before each step, so that a step is either done whole or fails with nothing changed.
  async #fetchMore() {
    if (this.upcoming.length > AHEAD || this.#until === null) return;
    const query = { ...this.filters, until: this.#until, limit: FETCHED };
    const { total, images } = await api.listImages(query);
    this.upcoming.push(...images.filter(({ id }) => !this.#seen.has(id)));
    for (const { id } of images) this.#seen.add(id);
    this.#until = total > FETCHED ? (images.at(-1)?.time ?? this.#until) : null;
  }

  // Counted here, since the server reads a file for each image to count them.
  #recount(before, after) {
    this.#count(before, -1);
    this.#count(after, 1);
  }

  #count(entry, sign) {
    for (const [kind, counts] of Object.entries(this.counts)) {
      if (kind !== "any" && !entry.kept_for.includes(kind)) continue;
      counts.total += sign;
      counts.labelled += sign * isLabelled(entry);
      counts.correct += sign * (entry.true_class_index === entry.result.class_index);
    }
  }
}
