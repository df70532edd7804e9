// Shows a chain of messages, and what models and tools are streaming.

import { $, el, put, setOptions, stale } from "./dom.js";
import { counted } from "./format.js";

const ROLE_LABELS = { result: "tool result", error: "tool error" };
const MAX_PROGRESS = 20_000; // characters kept for each task

export function showChain({ chain, chains, which, refusal }, showEarlier) {
  setOptions($("chains"), chains.map((title, index) => [index, title]), which);
  $("chains").classList.toggle("none", !chains.length);
  showTab(chosenTab ?? (chain ? "chain" : "data"));
  if (!stale($("chain"), [chain, refusal])) return;
  withAutoScroll(() =>
    put(
      $("chain"),
      chain ? messages(chain, showEarlier) : el("p.hint", "There is no chain at this step."),
      refusal && message({ role: "error", text: refusal }, "the turn failed"),
    ),
  );
}

const messages = (chain, showEarlier) => [
  chain.facts.length > 0 && el("p.hint", chain.facts.join(" · ")),
  chain.system && message({ role: "system", text: chain.system }),
  chain.earlier > 0 && el("button", { click: showEarlier }, `Show more of the ${counted(chain.earlier, "earlier message")}`),
  chain.messages.map((item) => message(item)),
  chain.opening && message({ role: "assistant", text: chain.opening }, "the reply must begin"),
  !chain.system && !chain.messages.length && el("p.hint", "No messages yet."),
  chain.reply && [el("p.divider", "The model replied"), message(chain.reply)],
];

const message = ({ role, text, id, calls = [], extras = [] }, label = ROLE_LABELS[role] ?? role) =>
  el(
    `article.message.${role}`,
    el("h3", label, id && el("span", id)),
    text && el("p", text),
    calls.map((call) => el("code.call", { title: call.id }, el("b", call.name), el("bdi", call.arguments))),
    extras.map((extra) => el("span.tag", extra)),
  );

function withAutoScroll(change) {
  const pane = $("talk");
  change();
  if (atEnd) pane.scrollTop = pane.scrollHeight;
}

let atEnd = true;
$("talk").addEventListener("scroll", ({ target }) => {
  atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 40;
});
new ResizeObserver(() => withAutoScroll(() => {})).observe($("talk"));

export const PROGRESS_LABELS = { reasoning: "reasoning", progress: "so far", partial_output: "output so far", tool_progress: "progress" };

const streaming = new Map(); // {attempt, nodes} by task, with a node for each kind of event

function removeProgress(task) {
  for (const node of Object.values(streaming.get(task)?.nodes ?? {})) node.remove();
  streaming.delete(task);
}

export function showProgress(kind, { value, key, attempt, path }) {
  const task = JSON.stringify([path, key]);
  withAutoScroll(() => {
    if (streaming.get(task)?.attempt !== attempt) {
      removeProgress(task);
      streaming.set(task, { attempt, nodes: {} });
    }
    const { nodes } = streaming.get(task);
    if (!nodes[kind]) {
      const role = { reasoning: "note", tool_progress: "result" }[kind] ?? "assistant";
      nodes[kind] = message({ role, text: " " }, `${key}, ${PROGRESS_LABELS[kind]}`);
      nodes[kind].lastChild.textContent = "";
      $("progress").append(nodes[kind]);
    }
    const paragraph = nodes[kind].lastChild;
    const before = kind === "progress" || kind === "reasoning" ? paragraph.textContent : ""; // Other values replace the last.
    const text = typeof value === "string" ? before + value : JSON.stringify(value);
    paragraph.textContent = text.slice(-MAX_PROGRESS);
  });
}

// Removes a task's progress when a step brings its result.
export function endProgress({ updates }) {
  for (const { event, path } of updates.filter((item) => item.kind === "transition")) {
    removeProgress(JSON.stringify([path, /^(?:Done|Failed)\((.*)\)$/s.exec(event)?.[1]]));
  }
}

export function clearProgress(toTheEnd = false) {
  streaming.clear();
  put($("progress"));
  atEnd ||= toTheEnd;
}

let chosenTab = null; // Until the user picks a tab, the data is shown if there is no chain.

function showTab(tab) {
  [$("show-chain").ariaPressed, $("show-data").ariaPressed] = [tab === "chain", tab === "data"];
  $("talk").hidden = $("chains").hidden = tab !== "chain";
  $("data").hidden = tab !== "data";
}

for (const tab of ["chain", "data"]) $(`show-${tab}`).addEventListener("click", () => showTab((chosenTab = tab)));
