// Fills filters.html. The filters live in the page's address, under the names that the API takes.
// While the form says something else, the part of the page that they select cannot be used.

import { byId } from "./elements.js";

const form = byId("filters");
const fields = [...form.elements].filter(({ name }) => name);
const isTime = ({ type }) => type === "datetime-local";
const isList = ({ name }) => name === "model" || name === "source";
const titleOf = (field) => field.labels[0].firstChild.textContent.trim();
let shown = {};

// A filter that cannot be read is an error, as leaving it out would select other images.
export function filtersInAddress() {
  const filters = {};
  for (const [name, value] of new URLSearchParams(location.search)) {
    const field = fields.find((each) => each.name === name);
    if (!field) throw misread(`has the unknown filter “${name}”`);
    if (name in filters) throw misread(`has the filter “${name}” twice`);
    if (value && !takes(field, value)) throw misread(`has “${value}” for “${name}”, which is not possible`);
    // An empty source is that of the images with none. An empty feedback overrides a default.
    if (value || name === "source" || name === "feedback") filters[name] = value;
  }
  return filters;
}

function takes(field, value) {
  if (isTime(field)) return localTime(value) && /(Z|[+-]\d\d:?\d\d)$/.test(value);
  return isList(field) || !field.options || [...field.options].some((o) => o.value === value);
}

function misread(fault) {
  form.closest("details")?.setAttribute("open", "");
  return new Error(`This page's address ${fault}. Choose the filters above, and press Show.`);
}

// `models` has each model's sources.
export function showFilters(filters, models) {
  history.replaceState(null, "", `?${new URLSearchParams(filters)}`);
  offerLists(filters, models);
  for (const field of fields.filter((each) => !isList(each))) {
    const value = filters[field.name] ?? "";
    field.value = isTime(field) ? localTime(value) : value;
    if (value && byId("more-filters").contains(field)) byId("more-filters").open = true;
  }
  shown = filtersInForm();
}

export function offerLists(filters, models) {
  offer(byId("model"), Object.keys(models), filters.model);
  offer(byId("source"), Object.values(models).flat(), filters.source);
}

function offer(menu, known, chosen) {
  const names = [...new Set(chosen === undefined ? known : [...known, chosen])].sort();
  const text = (name) => `${name || "No source"}${known.includes(name) ? "" : " (no images)"}`;
  menu.replaceChildren(menu.options[0], ...names.map((name) => new Option(text(name), name)));
  menu.selectedIndex = 1 + names.indexOf(chosen);
}

export function filtersInWords(filters) {
  const words = (field) => {
    const value = filters[field.name];
    if (field.name === "source" && value === "") return "No source";
    if (!value) return "";
    const text = field.options && !isList(field) ? field.selectedOptions[0].text : value;
    if (field.name === "kept_for") return text;
    return `${titleOf(field)}: ${isTime(field) ? new Date(value).toLocaleString() : text}`;
  };
  return fields.map(words).filter(Boolean).join(" · ");
}

function localTime(text) {
  const time = new Date(text);
  if (Number.isNaN(time.getTime())) return "";
  return new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

function filtersInForm() {
  const isSet = (field) => (isList(field) ? field.selectedIndex > 0 : field.value.trim());
  const filled = fields.filter((field) => isSet(field) || field.name === "feedback");
  const text = (field) => {
    if (isTime(field)) return new Date(field.value).toISOString();
    return field.options ? field.value : field.value.trim();
  };
  return Object.fromEntries(filled.map((field) => [field.name, text(field)]));
}

form.oninput = () => {
  byId("selected").inert = JSON.stringify(filtersInForm()) !== JSON.stringify(shown);
};
form.onsubmit = (event) => {
  event.preventDefault();
  location.search = new URLSearchParams(filtersInForm());
};
// Back may bring the page out of the browser's memory, with the form as it was submitted.
window.onpageshow = ({ persisted }) => persisted && location.reload();
