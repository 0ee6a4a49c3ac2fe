// Users' text only ever goes into textContent, so it stays text.

export const byId = (id) => document.getElementById(id);

export function copyOf(template) {
  return document.importNode(byId(template).content, true);
}

export function write(parent, selector, text) {
  parent.querySelector(selector).textContent = text;
}

export function textElement(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

export function saveFile({ name, content }) {
  const href = URL.createObjectURL(content);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
