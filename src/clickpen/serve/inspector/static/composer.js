// The form that sends a run a message: text, or any other type that its machine accepts.

import { checkedJson, json, post, runPath } from "./api.js";
import { $, setOptions } from "./dom.js";

let run = null;
let machine = null;
let sent = () => {};
let sending = false;

const kind = () => machine.messages[$("type").selectedIndex];

export function showComposer(next, itsMachine, whenSent) {
  const other = run?.id !== next.id;
  [run, machine, sent] = [next, itsMachine, whenSent];
  $("composer").hidden = run.ended || !machine?.messages.length;
  if (!other || !machine?.messages.length) return;
  const text = machine.messages.findIndex(({ example }) => example === null);
  setOptions($("type"), machine.messages.map(({ label }, index) => [index, label]), text);
  $("how").hidden = !machine.served; // Only a server that runs the machine can wait for a reply.
  reset();
}

function reset() {
  const { example, call, fixed } = kind();
  $("message").hidden = fixed;
  $("message").value = example ?? "";
  $("message").placeholder = example === null ? "Write a message" : "The message, as JSON";
  $("message").classList.toggle("json", example !== null);
  $("how").value = call && machine.served ? "call" : "cast";
  showReply("");
}

function showReply(text, isProblem = false) {
  Object.assign($("reply"), { textContent: text, hidden: !text, className: isProblem ? "problem" : "" });
}

async function send(event) {
  event.preventDefault();
  const [{ id }, { type, example }, text, how] = [run, kind(), $("message").value, $("how").value];
  if (sending || !text.trim()) return;
  const path = machine.served
    ? runPath(id, how === "call" ? "call?timeout=10" : how)
    : `inspector/cast?${new URLSearchParams({ run: id })}`;
  sending = true;
  showReply(how === "call" ? "Waiting for the reply…" : "");
  try {
    const answer = await post(path, { type: json(type), message: example === null ? json(text) : checkedJson(text) });
    if (run.id !== id) return;
    if (example === null && $("message").value === text) $("message").value = "";
    if (how === "call") showReply("reply" in answer ? `Reply: ${json(answer.reply, null, 1)}` : "It was sent, and has no reply yet.");
    sent();
  } catch (error) {
    if (run.id === id) showReply(error.message, true);
  } finally {
    sending = false;
  }
}

$("type").addEventListener("change", reset);
$("composer").addEventListener("submit", send);
$("message").addEventListener("keydown", (event) => {
  const plain = kind().example === null && !event.shiftKey;
  if (event.key === "Enter" && !event.isComposing && (plain || event.ctrlKey || event.metaKey)) send(event);
});
