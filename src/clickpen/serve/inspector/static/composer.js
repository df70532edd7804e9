// The form that sends a run a message: text, or any other type that its machine accepts. Each type has its own draft.

import { checkedJson, json } from "./api.js";
import { $, setOptions } from "./dom.js";
import { draft, runKey } from "./drafts.js";
import { hasMessages, pathFor, send, showOutbox } from "./outbox.js";

let run = null;
let machine = null;

const kind = () => machine.messages[$("type").selectedIndex];
const textDraft = () => draft(runKey(run), "text", kind().label);
const howDraft = () => draft(runKey(run), "how", kind().label);
const typeDraft = () => draft(runKey(run), "type");

export function showComposer(next, itsMachine, sent) {
  const other = !run || runKey(run) !== runKey(next);
  [run, machine] = [next, itsMachine];
  showOutbox(runKey(run), { sent, refused });
  if (!machine?.messages.length) return void ($("composer").hidden = true);
  if (other) {
    const labels = machine.messages.map(({ label }) => label);
    const chosen = labels.indexOf(typeDraft().get());
    setOptions($("type"), [...labels.entries()], chosen < 0 ? machine.messages.findIndex(({ example }) => example === null) : chosen);
    $("how").hidden = !machine.served; // Only a server that runs the machine can wait for a reply.
    showDraft();
  }
  // A run that has ended takes no message, but what was typed for it stays in view.
  $("composer").hidden = run.ended && !textDraft().get() && !hasMessages(runKey(run));
  $("send").disabled = run.ended;
  $("send").textContent = run.ended ? "The run has ended" : "Send";
  const hasTurns = machine.messages.some(({ type }) => type === "CancelTurn");
  $("cancel-turn").hidden = !hasTurns || !["running", "waiting"].includes(run.status);
}

function showDraft() {
  const { example, call, fixed } = kind();
  $("message").hidden = fixed;
  $("message").value = textDraft().get() ?? example ?? "";
  $("message").placeholder = example === null ? "Write a message" : "The message, as JSON";
  $("message").classList.toggle("json", example !== null);
  $("how").value = machine.served ? (howDraft().get() ?? (call ? "call" : "cast")) : "cast";
  $("unsent").textContent = "";
}

function setText(text) {
  $("message").value = text;
  textDraft().set(text || null);
}

function refused(message) {
  if (message.run !== runKey(run) || !machine || message.label !== kind().label) return false;
  if (!$("message").value) setText(message.text);
  return $("message").value === message.text;
}

function submit(event) {
  event.preventDefault();
  const [{ type, label, example }, text] = [kind(), $("message").value];
  if (run.ended || !text.trim()) return;
  let message;
  try {
    message = example === null ? json(text) : checkedJson(text);
  } catch (error) {
    return void ($("unsent").textContent = error.message);
  }
  send({ run: runKey(run), path: pathFor(run.id, machine, $("how").value), fields: { type: json(type), message }, label, text });
  if (example === null) setText("");
}

function cancelTurn() {
  const replies = { true: "", false: "No turn was running." };
  send({ run: runKey(run), path: pathFor(run.id, machine, "call"), fields: { type: json("CancelTurn") }, text: "Cancel turn", replies });
}

$("type").addEventListener("change", () => (typeDraft().set(kind().label), showDraft()));
$("how").addEventListener("change", () => howDraft().set($("how").value));
$("composer").addEventListener("submit", submit);
// The second click of a double click would send the message twice, or cancel the next turn too.
$("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("cancel-turn").addEventListener("click", (event) => event.detail < 2 && cancelTurn());
$("message").addEventListener("input", () => {
  textDraft().set($("message").value || null);
  $("unsent").textContent = "";
});
$("message").addEventListener("keydown", (event) => {
  const plain = kind().example === null && !event.shiftKey;
  if (event.key === "Enter" && !event.isComposing && !event.repeat && (plain || event.ctrlKey || event.metaKey)) submit(event);
});
