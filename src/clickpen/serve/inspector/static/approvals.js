// A card for each pending approval, where the user can approve, edit or deny it, and for each question.

import { checkedJson, json, post, runPath } from "./api.js";
import { $, el } from "./dom.js";
import { moment } from "./format.js";

const cards = new Map(); // by request. A card is never redrawn, because the user may be typing in it.

export function showApprovals(run, about, changed) {
  const key = (request) => json([request.id, request.since]);
  const waiting = new Set([...run.approvals, ...run.questions].map(key));
  for (const [item, node] of cards) {
    if (waiting.has(item)) continue;
    if (node.contains(document.activeElement)) $("talk").focus();
    node.remove();
    cards.delete(item);
  }
  for (const approval of run.approvals.filter((item) => !cards.has(key(item)))) {
    cards.set(key(approval), $("approvals").appendChild(card(run.id, approval, about.may_decide, changed)));
  }
  for (const question of run.questions.filter((item) => !cards.has(key(item)))) {
    cards.set(key(question), $("approvals").appendChild(questionCard(run.id, question, !about.traces, changed)));
  }
}

function questionCard(run, question, mayAnswer, changed) {
  const problem = el("p.problem", { role: "alert" });
  const keydown = (event) => event.key === "Enter" && !event.isComposing && send(json(box.value), event);
  const box = el("input", { placeholder: "Answer", "aria-label": "Answer", keydown });
  const choices = question.choices.map(([label, value]) => el("button", { click: (event) => send(value, event) }, label));
  const controls = el(
    "fieldset",
    { tabindex: choices.length ? -1 : null },
    choices.length ? choices : [box, el("button.primary", { click: (event) => send(json(box.value), event) }, "Answer")],
    el("button", { click: (event) => send("null", event) }, "Decline"),
  );

  async function send(answer, event) {
    if (event.detail > 1) return; // The second click of a double click could land on the next question.
    problem.textContent = "";
    try {
      controls.disabled = true;
      await post(runPath(run, "answer"), { question: json(question.id), answer });
      $("talk").focus();
      changed();
    } catch (error) {
      problem.textContent = error.message;
      controls.disabled = false;
    }
  }

  return el(
    "section.approval.question",
    { "aria-label": `Question of ${question.name}` },
    el("h2", { title: `Since ${moment(question.since)}` }, el("code", question.name), " waits for an answer"),
    el("p", question.text),
    question.why && el("p.why", question.why),
    question.schema && el("pre", question.schema),
    problem,
    mayAnswer && controls,
  );
}

function card(run, approval, mayDecide, changed) {
  const shown = el("pre", approval.arguments);
  const rows = Math.min(10, approval.arguments.split("\n").length);
  const editor = el("textarea", { "aria-label": "Arguments", rows, spellcheck: false, hidden: "" }, approval.arguments);
  const why = el("input", { placeholder: "Reason (optional)", "aria-label": "Reason" });
  const problem = el("p.problem", { role: "alert" });
  const approve = el("button.primary", { click: (event) => decide("approve", event) }, "Approve");
  const edit = el("button", { click: toggle }, "Edit");
  const controls = el("fieldset", why, approve, edit, el("button", { click: (event) => decide("deny", event) }, "Deny"));

  function toggle() {
    [editor.hidden, shown.hidden] = [shown.hidden, editor.hidden];
    editor.value = approval.arguments;
    approve.textContent = editor.hidden ? "Approve" : "Approve as edited";
    edit.textContent = editor.hidden ? "Edit" : "Undo";
    editor.focus();
  }

  async function decide(verb, click) {
    if (click.detail > 1) return; // The second click of a double click could land on the next approval.
    problem.textContent = "";
    try {
      const edited = verb === "approve" && !editor.hidden ? checkedJson(editor.value) : null;
      controls.disabled = editor.readOnly = true;
      await post(runPath(run, verb), { approval: json(approval.id), why: json(why.value), arguments: edited });
      $("talk").focus();
      changed();
    } catch (error) {
      problem.textContent = error.message;
      controls.disabled = editor.readOnly = false;
    }
  }

  return el(
    "section.approval",
    { "aria-label": `Approval of ${approval.name}` },
    el("h2", { title: `Since ${moment(approval.since)}` }, el("code", approval.name), " waits for approval"),
    approval.why && el("p.why", approval.why),
    shown,
    editor,
    problem,
    mayDecide && controls,
  );
}
