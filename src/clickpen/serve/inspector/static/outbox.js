// The messages that this tab is sending, and what became of them.
// They go one at a time, in order. Each keeps its idempotency key, also across a reload, so a resend is harmless.

import { json, newKey, post, runPath } from "./api.js";
import { $, el, put, stale } from "./dom.js";
import { draft } from "./drafts.js";

const WAIT = 1; // seconds that a request waits for a call's reply, and so may hold up the next message
const PAUSE = 1500; // ms before a call's reply is asked for again
const QUIET = 400; // ms in which a message is not listed, since most are sent by then
const STATES = { sending: "Sending…", waiting: "Waiting for the reply…" };

const stored = draft("outbox");
let messages = stored.get() ?? [];
let queue = Promise.resolve();
let shownRun = null;
let handlers = { sent() {}, refused: () => false };

export const hasMessages = (run) => messages.some((message) => message.run === run);

// `refused(message)` returns true if it has put the message's text back into the box.
export function showOutbox(run, itsHandlers) {
  [shownRun, handlers] = [run, itsHandlers];
  draw();
}

export function pathFor(id, machine, how) {
  if (!machine.served) return `inspector/cast?${new URLSearchParams({ run: id })}`;
  return runPath(id, how === "call" ? `call?timeout=${WAIT}` : how);
}

// A message has its `run`, `path`, `fields` and `text`. `replies` may give the words for each reply, by its JSON.
export function send(message) {
  messages = messages.filter((other) => other.run !== message.run || !other.finished);
  message = { ...message, key: newKey(), state: "sending", since: Date.now() };
  messages.push(message);
  changed();
  setTimeout(draw, QUIET + 10);
  enqueue(message);
}

function enqueue(message) {
  queue = queue.then(() => messages.includes(message) && attempt(message)).catch(reportError);
}

async function attempt(message) {
  try {
    const answer = await post(message.path, message.fields, message.key);
    if (answer && !("reply" in answer)) {
      message.state = "waiting";
      setTimeout(() => enqueue(message), PAUSE);
    } else {
      const result = answer && (message.replies?.[json(answer.reply)] ?? `Reply: ${json(answer.reply, null, 1)}`);
      if (result) Object.assign(message, { state: "replied", result, finished: true });
      else forget(message);
      handlers.sent();
    }
  } catch (error) {
    if (error.status === 0 || error.status >= 500) {
      Object.assign(message, { state: "unknown", result: `The run may not have this message. ${error.message}` });
    } else {
      Object.assign(message, { state: "refused", result: error.message, finished: handlers.refused(message) });
    }
  }
  changed();
}

function forget(message) {
  messages = messages.filter((other) => other !== message);
}

function retry(message) {
  message.state = "sending";
  changed();
  enqueue(message);
}

function changed() {
  stored.set(messages.filter((message) => !message.finished));
  draw();
}

function draw() {
  const listed = messages.filter(({ run, state, since }) => run === shownRun && (state !== "sending" || Date.now() - since > QUIET));
  $("reply").hidden = !listed.length;
  if (stale($("reply"), listed.map(({ key, state }) => [key, state]))) put($("reply"), listed.map(row));
}

function row(message) {
  const { state, text, result } = message;
  const button = (label, click) => el("button.quiet", { type: "button", click }, label);
  return el(
    `div.${state}`,
    el("q", text),
    el(state === "refused" || state === "unknown" ? "p.problem" : "p", STATES[state] ?? result),
    state === "unknown" && button("Send again", () => retry(message)),
    state !== "sending" && button("Dismiss", () => (forget(message), changed())),
  );
}

// A reload may itself have cut a request off, and so left its outcome unknown.
messages.filter(({ state }) => state in STATES || state === "unknown").forEach(enqueue);
