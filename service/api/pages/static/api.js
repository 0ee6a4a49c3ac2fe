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
  constructor(message, status = 0, code = "") {
    super(message);
    Object.assign(this, { status, code });
  }

  // Whether the same request could succeed later.
  get isPassing() {
    return ![400, 413, 415, 422].includes(this.status);
  }
}

// The server's own words for these codes and statuses are meant for programs.
const PLAIN_WORDS = {
  flagged_store_off: "This server keeps no images. Whoever runs it can start it with --flagged-dir.",
  flagged_store_unavailable: "The server cannot use the folder of its images. Tell whoever runs it.",
  flagged_not_found: "The server has no such image. It may have been deleted.",
  model_not_found: "The server no longer has the model, or the version, that this needs.",
  401: "The server needs a valid API key. Enter one at the top of the page.",
  429: "The server is busy. Try again in a moment.",
  500: "The server failed. Try again, and tell whoever runs it if this goes on.",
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
  const request = { method: "POST", body, headers: TRIAL, signal, seconds: PREDICTION_SECONDS };
  return call(address, request).catch((refusal) => {
    // The server takes text for a file's name, sent by mistake in place of the file.
    refusal.message = refusal.message.replace(/[^.]*\bcurl\b.*/, " Pick image files.");
    throw refusal;
  });
}

export const listImages = (filters) => call(`v1/flagged?${query(filters)}`);
export const nextImages = (filters) => call(`v1/flagged/next?${query(filters)}`, { method: "POST" });
export const storeState = () => call("v1/flagged/state");
export const summarise = (filters) => call(`v1/flagged/summary?${query(filters)}`);
export const listNewClasses = async (model) =>
  (await call(`v1/flagged/new-classes?${query({ model, kept_for: "any" })}`)).classes;
export const preview = (id) => call(`v1/flagged/${id}/preview`, { read: (reply) => reply.blob() });

const JUST_LABELLED = { label_conflict: "Nothing was deleted: somebody has just given a label. Look again first." };

export function deleteImages(filters, labelsSeen) {
  const invalid_request =
    "Nothing was deleted: deleting by label would make the random sample unfair. Set Label to " +
    "“Given or not”, and narrow by source or time.";
  const address = `v1/flagged?${query(filters)}&max_labels=${labelsSeen}`;
  return call(address, { method: "DELETE", words: { invalid_request, ...JUST_LABELLED } });
}

// These give null for an image that is gone.
const ofImage = (path, method, words) =>
  call(`v1/flagged/${path}`, { method, words }).catch((refusal) => {
    if (refusal.code === "flagged_not_found") return null;
    throw refusal;
  });
export const getImage = (id) => ofImage(id, "GET");
export const deleteImage = (id, labelsSeen) => ofImage(`${id}?max_labels=${labelsSeen}`, "DELETE", JUST_LABELLED);
export const skipImage = (id, labeller) => ofImage(`${id}/skip?${query({ labeller })}`, "POST");
export const unskipImage = (id, labeller) => ofImage(`${id}/skip?${query({ labeller })}`, "DELETE");

export function exportImages(filters) {
  const read = async (reply) => ({
    name: reply.headers.get("Content-Disposition").match(/"(.*)"/)[1],
    content: await reply.blob(),
  });
  const words = {
    flagged_not_found: "There is nothing of that kind to export yet.",
    mixed_export: "An export cannot mix the classes of several models or versions. Choose one in the filters.",
  };
  return call(`v1/flagged.zip?${query(filters)}`, { read, words, seconds: 3600 });
}

export function giveLabel(feedback) {
  const headers = { "Content-Type": "application/json" };
  return call("v1/feedback", { method: "POST", headers, body: JSON.stringify(feedback) });
}

export const takeLabelBack = (id, replaces) =>
  call(`v1/feedback/${id}?${query({ replaces })}`, { method: "DELETE" });

// An empty source is a filter: that of the images with none.
const isSet = ([name, value]) => value || (name === "source" && value === "");
const query = (filters) => new URLSearchParams(Object.entries(filters).filter(isSet));
const readJson = (reply) => (reply.status === 204 ? null : reply.json());

export async function call(address, { read = readJson, words = {}, seconds = PATIENCE_SECONDS, ...options } = {}) {
  const key = storedKey();
  if (key && /[^!-~]/.test(key)) throw new Refusal(PLAIN_WORDS[401], 401);
  const headers = { ...options.headers, ...(key && { "X-API-Key": key }) };
  headers["X-Laplace-Serve-Page"] = "1"; // No other site can send it.
  const deadline = AbortSignal.timeout(1000 * seconds);
  const signal = options.signal ? AbortSignal.any([options.signal, deadline]) : deadline;
  let response, error;
  try {
    response = await fetch(address, { ...options, headers, signal });
    if (response.ok) return await read(response);
    error = (await response.json()).error;
  } catch {
    if (deadline.aborted) throw new Refusal(PLAIN_WORDS[504], 504);
    if (!response) {
      throw new Refusal("The server cannot be reached. Check that it is running, and try again.");
    }
  }
  const { status } = response;
  const unexplained = `The server, or a proxy before it, gave no usable answer (status ${status}).`;
  const plain = words[error?.code] ?? PLAIN_WORDS[error?.code] ?? PLAIN_WORDS[status];
  throw new Refusal(plain ?? error?.message ?? unexplained, status, error?.code);
}
