// The HTTP client. Every URL is relative, so the page works under any prefix.

import { $ } from "./dom.js";

// `status` is 0 if no response came, in which case the server may or may not have acted.
export class RequestError extends Error {
  constructor(message, status, type = null) {
    super(message);
    Object.assign(this, { status, type });
  }
}

// The base omits any user name and password in the page's address, because fetch refuses them.
export const url = (path) => new URL(path, location.origin + location.pathname);

export const runPath = (id, ending) => `runs/${encodeURIComponent(id)}/${ending}`;

async function request(path, options) {
  let response, text;
  try {
    response = await fetch(url(path), options);
    text = await response.text();
  } catch {
    throw new RequestError("The server cannot be reached.", 0);
  }
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  const body = isJson ? JSON.parse(text) : null;
  if (response.ok) return body;
  throw new RequestError(body?.error?.message ?? `The server answered ${response.status}.`, response.status, body?.error?.type);
}

export function get(what, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== "");
  return request(`inspector/${what}?${new URLSearchParams(given)}`);
}

let unanswered = null;

export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

// `fields` are JSON texts, because parsing would round large integers.
// A request that got no response keeps its idempotency key, so resending it is harmless.
export async function post(path, fields = {}, key = null) {
  const pairs = Object.entries(fields).filter(([, text]) => text !== null);
  const body = `{${pairs.map(([name, text]) => `"${name}":${text}`)}}`;
  const again = unanswered?.path === path && unanswered.body === body;
  key ??= again ? unanswered.key : newKey();
  const headers = { "Content-Type": "application/json", "Idempotency-Key": key };
  if (again) unanswered = null;
  try {
    return await request(path, { method: "POST", headers, body });
  } catch (error) {
    if (error.status === 0 || error.status >= 500) unanswered = { path, body, key };
    throw error;
  }
}

export const json = JSON.stringify;

// Returns the text unchanged, or throws if it is not one JSON value.
export function checkedJson(text) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new RequestError(`That is not JSON: ${error.message}`, 422);
  }
  return text;
}

// Returns a function that runs `work`. Calls made while it is running share one further run.
export function coalesced(work) {
  let running = null;
  let again = false;
  return () => {
    again = true;
    running ??= (async () => {
      while (again) {
        again = false;
        await Promise.resolve().then(work).catch(showError);
      }
      running = null;
    })();
    return running;
  };
}

let noticeTimer;

export function showError(error, lead = "") {
  if (!(error instanceof RequestError)) reportError(error);
  $("notice").textContent = lead + error.message;
  $("notice").hidden = false;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ($("notice").hidden = true), error.status ? 8000 : 3000);
}
