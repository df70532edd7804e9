// The list of what waits for a person. A request that ends another way than the person chose leaves a note.

import { get, json, post, runPath, showError } from "./api.js";
import { approvalCard } from "./approvals.js";
import { $, el } from "./dom.js";
import { draft, runKey } from "./drafts.js";
import { questionCard } from "./questions.js";

const ACTIONS = { approve: "approval", deny: "denial", answer: "answer" };

const cards = new Map(); // by request. A card is never redrawn, because the person may be typing in it.
const closed = new Set(); // A response that was already under way may still list these requests.
const unconfirmed = new Set(); // the cards whose decision the run has yet to take from its inbox
let shownRun = null;

export function showCards(run, about, changed) {
  if (shownRun !== runKey(run)) {
    shownRun = runKey(run);
    cards.clear();
    $("approvals").replaceChildren();
  }
  const waiting = new Set();
  const kinds = [[run.approvals, approvalCard, about.may_decide], [run.questions, questionCard, !about.traces]];
  for (const [requests, draw, mayAct] of kinds) {
    for (const request of requests) {
      const key = json([shownRun, request.id, request.since]);
      waiting.add(key);
      if (closed.has(key)) continue;
      if (!cards.has(key)) {
        const card = { key, request, mayAct, run: run.id, draft: draft(key), act: (verb, fields) => act(card, verb, fields, changed) };
        card.node = $("approvals").appendChild(draw(card));
        cards.set(key, card);
      }
      cards.get(key).step = run.step;
    }
  }
  for (const card of cards.values()) {
    if (waiting.has(card.key) || card.verb) continue;
    const inUse = card.draft.get() || card.node.contains(document.activeElement) || $("approvals").matches(":hover");
    if (inUse) explain(card);
    else remove(card);
  }
  for (const card of unconfirmed) {
    if (card.run === run.id && !waiting.has(card.key) && (run.ended || !run.unread)) confirmTaken(card);
  }
  showCount();
}

// Throws if the request still waits.
async function act(card, verb, fields, changed) {
  card.verb = verb;
  try {
    await post(runPath(card.run, verb), fields);
    unconfirmed.add(card);
    card.draft.set(null);
    closed.add(card.key);
    remove(cards.get(card.key) ?? card);
    $("talk").focus();
  } catch (error) {
    if (error.type !== "NotWaiting") {
      card.verb = null;
      if (!card.node.isConnected) showError(error, `Run ${card.run}: your ${ACTIONS[verb]} failed. `);
      throw error;
    }
    await explain(card);
  }
  changed();
}

function remove(card) {
  cards.delete(card.key);
  card.node.remove();
  showCount();
}

const outcomeOf = ({ run, request, step }) => get("outcome", { run, request: request.id, step });

// A deadline or a cancellation can still come between a recorded decision and the run.
async function confirmTaken(card) {
  unconfirmed.delete(card);
  const outcome = await outcomeOf(card).catch(() => void unconfirmed.add(card));
  if (outcome?.dropped) showNote(card, outcome.text);
}

async function explain(card) {
  cards.delete(card.key);
  closed.add(card.key);
  for (const button of card.node.querySelectorAll("button")) button.disabled = true;
  const { text } = await outcomeOf(card).catch(() => ({ text: "it has already ended" }));
  showNote(card, text);
}

function showNote(card, outcome) {
  const { node, verb, request } = card;
  const lead = verb ? `Your ${ACTIONS[verb]} came too late` : "This no longer waits";
  const typed = [...node.querySelectorAll("textarea:not([hidden]), input:not([type])")].map((box) => box.value).filter(Boolean);
  const note = el(
    "section.late",
    { role: "alert" },
    el("h2", el("code", request.name), `: ${lead}`),
    el("p", outcome[0].toUpperCase() + outcome.slice(1)),
    typed.length > 0 && [el("p.hint", "What you typed was not used:"), el("pre", typed.join("\n"))],
    el("button", { click: (event) => event.detail < 2 && (note.remove(), $("talk").focus(), showCount()) }, "Dismiss"),
  );
  card.draft.set(null);
  if (!node.isConnected) {
    if (JSON.parse(card.key)[0] !== shownRun) note.prepend(el("p.hint", `In the run ${card.run}`));
    $("approvals").prepend(note);
  } else {
    note.style.minHeight = `${node.offsetHeight}px`; // No other card's button may move under the pointer.
    node.replaceWith(note);
  }
  showCount();
}

// Returns the cards whose top is above the list's view, and those whose buttons are below it.
function outOfView() {
  const view = $("approvals").getBoundingClientRect();
  const nodes = [...$("approvals").children].map((node) => [node, node.getBoundingClientRect()]);
  const where = (test) => nodes.filter(([, box]) => test(box)).map(([node]) => node);
  return { above: where((box) => box.top < view.top - 1), below: where((box) => box.bottom > view.bottom + 1) };
}

function showCount() {
  const list = $("approvals");
  $("waiting").hidden = cards.size < 2 && list.scrollHeight <= list.clientHeight;
  $("waiting-count").textContent = `${cards.size} waiting for a person`;
  const { above, below } = outOfView();
  Object.assign($("cards-above"), { hidden: !above.length, textContent: `↑ ${above.length} above` });
  Object.assign($("cards-below"), { hidden: !below.length, textContent: `↓ ${below.length} below` });
}

$("cards-above").addEventListener("click", () => outOfView().above.at(-1)?.scrollIntoView({ block: "nearest" }));
$("cards-below").addEventListener("click", () => {
  const [list, node] = [$("approvals"), outOfView().below[0]];
  list.scrollTop += Math.min(list.clientHeight, node.getBoundingClientRect().bottom - list.getBoundingClientRect().bottom + 8);
});
$("approvals").addEventListener("scroll", showCount);
addEventListener("resize", showCount);
