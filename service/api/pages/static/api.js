// Calls to the server. Addresses are relative, so the page also works under a proxy's prefix.

// sign-in.js stores the key under the same name. It lasts as long as the tab. Another server
// behind the same proxy must not be sent it.
const STORED_KEY = `laplace-serve-key ${new URL(".", location)}`;

const PATIENCE_SECONDS = 30;
const PREDICTION_SECONDS = 130; // Over the server's own limits for an upload and its answer.

export const TRIAL = { "X-Laplace-Serve-Trial": "1" }; // So it is no live traffic, and is not kept.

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

export async function predict(model, file, signal) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new Refusal("This is a folder, or a file that cannot be opened. Pick image files.", 400);
  }
  const body = new FormData();
  body.append("file", file);
  const address = `v1/models/${encodeURIComponent(model)}/predict`;
  return call(address, { method: "POST", body, headers: TRIAL, signal, seconds: PREDICTION_SECONDS });
}

export const listImages = (filters) => call(`v1/flagged?${query(filters)}`);
export const summarise = (filters) => call(`v1/flagged/summary?${query(filters)}`);
export const listNewClasses = async (model) =>
  (await call(`v1/flagged/new-classes?${query({ model, kept_for: "any" })}`)).classes;
export const preview = (id) => call(`v1/flagged/${id}/preview`, { read: (reply) => reply.blob() });
export const deleteImages = (filters) => call(`v1/flagged?${query(filters)}`, { method: "DELETE" });

export async function deleteImage(id) {
  try {
    await call(`v1/flagged/${id}`, { method: "DELETE" });
  } catch (refusal) {
    if (refusal.status !== 404) throw refusal;
  }
}

export function exportImages(filters) {
  const read = async (reply) => ({
    name: reply.headers.get("Content-Disposition").match(/"(.*)"/)[1],
    content: await reply.blob(),
  });
  return call(`v1/flagged.zip?${query(filters)}`, { read, seconds: 3600 });
}

export function giveLabel(feedback) {
  const headers = { "Content-Type": "application/json" };
  return call("v1/feedback", { method: "POST", headers, body: JSON.stringify(feedback) });
}

export const takeLabelBack = (id) => call(`v1/feedback/${id}`, { method: "DELETE" });

const query = (filters) => new URLSearchParams(Object.entries(filters).filter(([, set]) => set));
const readJson = (reply) => (reply.status === 204 ? null : reply.json());

export async function call(address, { read = readJson, seconds = PATIENCE_SECONDS, ...options } = {}) {
  const key = storedKey();
  if (key && /[^!-~]/.test(key)) throw new Refusal(PLAIN_WORDS[401], 401);
  const headers = { ...options.headers, ...(key && { "X-API-Key": key }) };
  headers["X-Laplace-Serve-Page"] = "1"; // No other site can send it.
  const deadline = AbortSignal.timeout(1000 * seconds);
  const signal = options.signal ? AbortSignal.any([options.signal, deadline]) : deadline;
  let response, explanation;
  try {
    response = await fetch(address, { ...options, headers, signal });
    if (response.ok) return await read(response);
    explanation = (await response.json()).error.message;
  } catch {
    if (deadline.aborted) throw new Refusal(PLAIN_WORDS[504], 504);
    if (!response) {
      throw new Refusal("The server cannot be reached. Check that it is running, and try again.");
    }
  }
  const { status } = response;
  const unexplained = `The server, or a proxy before it, gave no usable answer (status ${status}).`;
  throw new Refusal(PLAIN_WORDS[status] ?? explanation ?? unexplained, status);
}
