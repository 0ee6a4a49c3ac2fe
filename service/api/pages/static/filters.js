// Fills filters.html. The filters live in the page's address, under the names that the API takes.

import { byId } from "./elements.js";

const form = byId("filters");
const fields = [...form.elements].filter(({ name }) => name);
const isTime = ({ type }) => type === "datetime-local";

// An empty filter is kept, since it overrides a page's default.
export function filtersInAddress() {
  const given = new URLSearchParams(location.search);
  const names = fields.map(({ name }) => name).filter((name) => given.has(name));
  return Object.fromEntries(names.map((name) => [name, given.get(name)]));
}

export function showFilters(filters) {
  history.replaceState(null, "", `?${new URLSearchParams(filters)}`);
  for (const field of fields) {
    const value = filters[field.name] ?? "";
    field.value = isTime(field) ? localTime(value) : value;
  }
}

function localTime(text) {
  const time = new Date(text);
  if (Number.isNaN(time.getTime())) return "";
  return new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

form.onsubmit = (event) => {
  event.preventDefault();
  const filled = fields.filter((field) => field.value.trim() || field.name === "feedback");
  const text = (field) => (isTime(field) ? new Date(field.value).toISOString() : field.value.trim());
  location.search = new URLSearchParams(filled.map((field) => [field.name, text(field)]));
};
