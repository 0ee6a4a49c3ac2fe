// Fills problem.html: what went wrong, and the form for an API key.

import { storeKey, storedKey } from "./api.js";
import { byId } from "./elements.js";

// It rests while the page is hidden, or asks for a key.
export async function repeat(seconds, action) {
  await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
  if (!document.hidden && byId("key-form").hidden) await action();
  repeat(seconds, action);
}

// `outcome` says what became of the reader's action.
export function showProblem(error, outcome = "") {
  const isNew = byId("problem").hidden || outcome;
  byId("problem").textContent = `${outcome} ${error.message}`.trim();
  byId("problem").hidden = false;
  if (error.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
    byId("problem").textContent = "The server does not accept that key. Check it, and try again.";
    byId("problem").hidden = !storedKey();
  }
  if (isNew) byId("problem").scrollIntoView({ block: "nearest" });
}

export function hideProblem() {
  byId("key-form").hidden = byId("problem").hidden = true;
}

export function onNewKey(retry) {
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    storeKey(byId("key").value.trim());
    retry().catch(showProblem);
  };
}
