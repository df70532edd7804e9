// A chain of messages, and the words that a model is writing now.

import { $, el, offer, put, stale } from "./dom.js";
import { counted } from "./format.js";

const SPEAKERS = { result: "tool result", error: "tool error" };
const MAX_PROGRESS = 20_000; // characters that are kept of each task's

export function showChain({ chain, chains, which, refusal }, showEarlier) {
  offer($("chains"), chains.map((title, index) => [index, title]), which);
  $("chains").classList.toggle("none", !chains.length);
  showTab(chosenTab ?? (chain ? "chain" : "data"));
  if (!stale($("chain"), [chain, refusal])) return;
  keepingToTheEnd(() =>
    put(
      $("chain"),
      chain ? messages(chain, showEarlier) : el("p.hint", "There is no chain at this step."),
      refusal && message({ role: "error", text: refusal }, "the turn failed"),
    ),
  );
}

const messages = (chain, showEarlier) => [
  chain.system && message({ role: "system", text: chain.system }),
  chain.earlier > 0 && el("button", { click: showEarlier }, `Show more of the ${counted(chain.earlier, "earlier message")}`),
  chain.messages.map((each) => message(each)),
  chain.opening && message({ role: "assistant", text: chain.opening }, "the reply must begin"),
  !chain.system && !chain.messages.length && el("p.hint", "No messages yet."),
  chain.reply && [el("p.divider", "The model replied"), message(chain.reply)],
];

const message = ({ role, text, id, calls = [], extras = [] }, speaker = SPEAKERS[role] ?? role) =>
  el(
    `article.message.${role}`,
    el("h3", speaker, id && el("span", id)),
    text && el("p", text),
    calls.map((call) => el("code.call", { title: call.id }, el("b", call.name), el("bdi", call.arguments))),
    extras.map((extra) => el("span.tag", extra)),
  );

function keepingToTheEnd(change) {
  const talk = $("talk");
  change();
  if (atEnd) talk.scrollTop = talk.scrollHeight;
}

let atEnd = true;
$("talk").addEventListener("scroll", ({ target }) => {
  atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 40;
});
new ResizeObserver(() => keepingToTheEnd(() => {})).observe($("talk"));

const writing = new Map(); // by task: its attempt, and its paragraph

export function showProgress({ value, key, attempt, path }) {
  const task = JSON.stringify([path, key]);
  keepingToTheEnd(() => {
    if (writing.get(task)?.attempt !== attempt) {
      writing.get(task)?.node.remove();
      const node = message({ role: "assistant", text: " " }, `${key}, so far`);
      node.lastChild.textContent = "";
      writing.set(task, { attempt, node });
      $("progress").append(node);
    }
    const paragraph = writing.get(task).node.lastChild;
    const text = typeof value === "string" ? paragraph.textContent + value : JSON.stringify(value);
    paragraph.textContent = text.slice(-MAX_PROGRESS);
  });
}

// What a task has published gives way to its result, when a step brings that.
export function endProgress({ updates }) {
  for (const { event, path } of updates.filter((each) => each.kind === "transition")) {
    const task = JSON.stringify([path, /^(?:Done|Failed)\((.*)\)$/s.exec(event)?.[1]]);
    writing.get(task)?.node.remove();
    writing.delete(task);
  }
}

export function clearProgress(toTheEnd = false) {
  writing.clear();
  put($("progress"));
  atEnd ||= toTheEnd;
}

let chosenTab = null; // until a person chooses, the data stands in where there is no chain

function showTab(tab) {
  [$("show-chain").ariaPressed, $("show-data").ariaPressed] = [tab === "chain", tab === "data"];
  $("talk").hidden = $("chains").hidden = tab !== "chain";
  $("data").hidden = tab !== "data";
}

for (const tab of ["chain", "data"]) $(`show-${tab}`).addEventListener("click", () => showTab((chosenTab = tab)));
