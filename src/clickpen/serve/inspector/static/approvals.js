// A card for each pending approval, where the user can approve, edit or deny it.

import { checkedJson, json, post, runPath } from "./api.js";
import { $, el } from "./dom.js";
import { moment } from "./format.js";

const cards = new Map(); // by approval. A card is never redrawn, because the user may be typing in it.

export function showApprovals(run, mayDecide, changed) {
  const key = (approval) => json([approval.id, approval.since]);
  const waiting = new Set(run.approvals.map(key));
  for (const [item, node] of cards) {
    if (waiting.has(item)) continue;
    if (node.contains(document.activeElement)) $("talk").focus();
    node.remove();
    cards.delete(item);
  }
  for (const approval of run.approvals.filter((item) => !cards.has(key(item)))) {
    cards.set(key(approval), $("approvals").appendChild(card(run.id, approval, mayDecide, changed)));
  }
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
