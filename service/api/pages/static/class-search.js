// A text field that finds a class among thousands, as an ARIA combobox.

import { byId, textElement } from "./elements.js";
import { counted } from "./words.js";

const SHOWN = 8;

const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().trim();

export class ClassSearch {
  #field = byId("search");
  #classes = [];
  #found = [];
  #active = 0;

  // `onChoice` gets {label, class_index, isShared}. The last says that two classes have the name.
  // A class that the model lacks has no class_index.
  constructor(onChoice) {
    this.onChoice = onChoice;
    this.#field.oninput = () => this.#find();
    this.#field.onkeydown = (event) => this.#press(event);
    // A button apart from the matches, so that Enter on a misspelling adds nothing.
    byId("new-class").onclick = () => onChoice({ label: this.#field.value.trim() });
  }

  offer(names, newNames) {
    const uses = new Map();
    for (const name of names) uses.set(name, (uses.get(name) ?? 0) + 1);
    this.#classes = names.map((label, class_index) => {
      return { label, class_index, isShared: uses.get(label) > 1, text: plain(label) };
    });
    this.#classes.push(...newNames.map((label) => ({ label, text: plain(label) })));
  }

  // Gives what was typed, and which match was active.
  close() {
    const state = { typed: this.#field.value, active: this.#active };
    this.#field.value = "";
    this.#field.blur();
    this.#find();
    return state;
  }

  // With what `close` gave, unless more was typed since: half a name may match another class.
  reopen({ typed, active }) {
    if (!typed || this.#field.value) return;
    this.#field.value = typed;
    this.#field.focus({ preventScroll: true });
    this.#find();
    this.#activate(active);
  }

  #find() {
    const wanted = plain(this.#field.value);
    const words = wanted.split(/\s+/);
    const rank = ({ text }) => (text === wanted ? 0 : text.startsWith(wanted) ? 1 : 2);
    const all = this.#classes.filter(({ text }) => wanted && words.every((w) => text.includes(w)));
    this.#found = all.sort((a, b) => rank(a) - rank(b)).slice(0, SHOWN);
    byId("matches").replaceChildren(...this.#found.map((each, at) => this.#option(each, at)));
    const more = all.length > SHOWN ? `${counted(all.length - SHOWN, "more match", "more matches")}. Keep typing.` : "";
    byId("search-note").textContent = wanted && !all.length ? "No class matches." : more;
    byId("new-class").textContent = `Add “${this.#field.value.trim()}” as a new class`;
    byId("new-class").hidden = this.#found[0]?.text === wanted;
    byId("search-results").hidden = !wanted;
    this.#field.setAttribute("aria-expanded", Boolean(wanted));
    this.#activate(0);
  }

  #option(choice, at) {
    const { label, class_index, isShared } = choice;
    const remark = class_index === undefined ? " (new)" : isShared ? ` (class ${class_index})` : "";
    const option = textElement("li", label + remark);
    option.id = `match-${at}`;
    option.setAttribute("role", "option");
    option.onclick = () => this.onChoice(choice);
    return option;
  }

  #activate(position) {
    this.#active = position;
    const options = [...byId("matches").children];
    options.forEach((option, at) => option.setAttribute("aria-selected", at === position));
    this.#field.setAttribute("aria-activedescendant", options[position]?.id ?? "");
    options[position]?.scrollIntoView({ block: "nearest" });
  }

  #press(event) {
    const [count, step] = [this.#found.length, { ArrowDown: 1, ArrowUp: -1 }[event.key]];
    if (event.isComposing) return;
    if (event.key === "Escape") this.close();
    else if (count && event.key === "Enter" && !event.repeat) this.onChoice(this.#found[this.#active]);
    else if (count && step) this.#activate((this.#active + step + count) % count);
    else return;
    event.preventDefault();
  }
}
