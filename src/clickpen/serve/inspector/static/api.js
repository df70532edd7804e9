// The server. Every URL is relative, so the page works under any prefix.

import { $ } from "./dom.js";

// `status` is 0 if no answer came, so that the request may or may not have been taken.
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Without the name and password that the page's own address may have, which fetch refuses.
export const url = (path) => new URL(path, location.origin + location.pathname);

export const ofRun = (id, ending) => `runs/${encodeURIComponent(id)}/${ending}`;

async function request(path, options) {
  let response, text;
  try {
    response = await fetch(url(path), options);
    text = await response.text();
  } catch {
    throw new Refusal("The server cannot be reached.", 0);
  }
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  const body = isJson ? JSON.parse(text) : null;
  if (response.ok) return body;
  throw new Refusal(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export function get(what, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== "");
  return request(`inspector/${what}?${new URLSearchParams(given)}`);
}

let unanswered = null;

// `fields` are JSON texts, since parsing would round a person's large integers.
// What got no answer keeps its key, so sending it again is harmless.
export async function post(path, fields = {}) {
  const pairs = Object.entries(fields).filter(([, text]) => text !== null);
  const body = `{${pairs.map(([name, text]) => `"${name}":${text}`)}}`;
  const again = unanswered?.path === path && unanswered.body === body;
  const key = again ? unanswered.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "Content-Type": "application/json", "Idempotency-Key": key };
  unanswered = null;
  try {
    return await request(path, { method: "POST", headers, body });
  } catch (error) {
    if (error.status === 0 || error.status >= 500) unanswered = { path, body, key };
    throw error;
  }
}

export const json = JSON.stringify;

// What a person typed, if it is one JSON value.
export function typed(text) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Refusal(`That is not JSON: ${error.message}`, 422);
  }
  return text;
}

// Runs `work` one at a time. Calls that come meanwhile share one more run.
export function coalesced(work) {
  let running = null;
  let again = false;
  return () => {
    again = true;
    running ??= (async () => {
      while (again) {
        again = false;
        await Promise.resolve().then(work).catch(complain);
      }
      running = null;
    })();
    return running;
  };
}

let fading;

export function complain(error) {
  if (!(error instanceof Refusal)) reportError(error);
  $("notice").textContent = error.message;
  $("notice").hidden = false;
  clearTimeout(fading);
  fading = setTimeout(() => ($("notice").hidden = true), error.status ? 8000 : 3000);
}
