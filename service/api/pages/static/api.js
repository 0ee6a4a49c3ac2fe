// Calls to the server. Addresses are relative, so the page also works under a proxy's prefix.

// sign-in.js stores the key under the same name. It lasts as long as the tab.
const STORED_KEY = "laplace-serve-key";

export const storedKey = () => sessionStorage.getItem(STORED_KEY);
export const storeKey = (key) => sessionStorage.setItem(STORED_KEY, key);

export class Refusal extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }

  // Whether the same request could succeed later.
  get isPassing() {
    return ![400, 413, 415, 422].includes(this.status);
  }
}

// The server's own words for these are meant for programs.
const PLAIN_WORDS = {
  401: "The server needs a valid API key. Enter one at the top of the page.",
  429: "The server is busy. Try again in a moment.",
  503: "The server is not available just now. Try again in a moment.",
  504: "The server took too long to answer. Try again in a moment.",
};

export async function listModels() {
  return (await call("v1/models")).models;
}

export async function predict(model, file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new Refusal("This is a folder, or a file that cannot be opened. Pick image files.", 400);
  }
  const body = new FormData();
  body.append("file", file);
  return call(`v1/models/${encodeURIComponent(model)}/predict`, { method: "POST", body });
}

export const listFlagged = (query) => call(`v1/flagged?${new URLSearchParams(query)}`);
export const flaggedImage = (id) => call(`v1/flagged/${id}/image`, {}, { isFile: true });

async function call(address, options = {}, { isFile = false } = {}) {
  const key = storedKey();
  if (key && /[^!-~]/.test(key)) throw new Refusal(PLAIN_WORDS[401], 401);
  let response;
  try {
    response = await fetch(address, { ...options, headers: key ? { "X-API-Key": key } : {} });
  } catch {
    throw new Refusal("The server cannot be reached. Check that it is running, and try again.");
  }
  if (response.ok && isFile) return response.blob();
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  const { status } = response;
  const unexplained = `The server, or a proxy before it, gave no usable answer (status ${status}).`;
  throw new Refusal(PLAIN_WORDS[status] ?? reply?.error?.message ?? unexplained, status);
}
