// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

import { byId } from "./dom.js";

const KEY = "banyan-key";
const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const CUT_OFF = "The connection to the server closed before the reply ended.";

/** Resolves to whether a key was given. */
export function askForKey(wasRefused) {
  const dialog = byId("key-dialog");
  byId("key-fault").hidden = !wasRefused;
  byId("change-key").hidden = false;
  dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => {
    const closed = () => {
      const input = byId("key");
      if (dialog.returnValue && input.value) sessionStorage.setItem(KEY, input.value.trim());
      input.value = "";
      resolve(Boolean(dialog.returnValue));
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}

/** Rewords the TypeError with which a browser reports any failure of the network. */
async function reaching(promise, message) {
  try {
    return await promise;
  } catch (error) {
    throw error instanceof TypeError ? new Error(message) : error;
  }
}

/** A successful response. It asks for the key for as long as the server does. */
export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
    const response = await reaching(fetch(path, { ...options, headers }), UNREACHABLE);
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey(Boolean(key)))) continue;
    const body = await response.json().catch(() => ({}));
    throw new Error(body.error?.message ?? `The server answered ${response.status}.`);
  }
}

/** Resolves to the reply's chunks, once the server has taken the request. */
export async function openChat(body, signal) {
  const request = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  return readChunks(response);
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reaching(reader.read(), CUT_OFF);
    if (done) throw new Error(CUT_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
