// The card of an approval, where a person can approve, edit or deny it. An edit is checked before it is sent.

import { coalesced, json, post } from "./api.js";
import { el } from "./dom.js";
import { moment } from "./format.js";

const TYPING_PAUSE = 250; // ms before an edit is checked

export function approvalCard({ run, request: approval, mayAct, draft, act }) {
  // `rejected` is an earlier edit that the agent found invalid. The run now has it in place of the original.
  const { rejected, arguments: original } = approval;
  const typed = draft.get() ?? { editing: Boolean(rejected), edit: rejected?.edit ?? original, reason: rejected?.reason ?? "" };
  let { editing } = typed;
  let checked = null; // the latest text that the server has checked, and its problem
  let timer;

  const shown = el("pre", original);
  const rows = Math.min(10, original.split("\n").length);
  const editor = el("textarea", { "aria-label": "Arguments", rows, spellcheck: false, input: edited }, typed.edit);
  const why = el("input", { placeholder: "Reason", "aria-label": "Reason", value: typed.reason, input: save });
  const invalid = el("p.problem", { role: "alert" });
  const failure = el("p.problem", { role: "alert" });
  const approve = el("button.primary", { click: (event) => decide("approve", event) });
  const edit = el("button", { click: toggle });
  const controls = el("fieldset", why, approve, approval.editable && edit, el("button", { click: (event) => decide("deny", event) }, "Deny"));

  function problem() {
    const text = editing ? editor.value : original;
    if (text === rejected?.edit) return rejected.problem;
    return editing && checked?.text === text ? checked.problem : null;
  }

  function draw() {
    [editor.hidden, shown.hidden] = [!editing, editing];
    editor.readOnly = !mayAct;
    approve.textContent = editing ? "Approve as edited" : "Approve";
    edit.textContent = editing ? "Undo" : "Edit";
    invalid.textContent = problem() ?? "";
    approve.disabled = editor.ariaInvalid = Boolean(problem());
  }

  async function check() {
    const text = editor.value;
    if (!editing || checked?.text === text) return;
    const answer = await post(`inspector/check-edit?${new URLSearchParams({ run })}`, { approval: json(approval.id), text: json(text) });
    if (editor.value !== text) return;
    checked = { text, problem: answer.problem };
    draw();
    if (answer.problem && document.activeElement === editor) controls.scrollIntoView({ block: "nearest" });
  }
  const checkSoon = coalesced(check);

  function save() {
    failure.textContent = "";
    draft.set({ editing, edit: editor.value, reason: why.value });
  }

  function edited() {
    save();
    clearTimeout(timer);
    timer = setTimeout(checkSoon, TYPING_PAUSE);
  }

  function toggle() {
    editing = !editing;
    editor.value = original;
    save();
    draw();
    editor.focus();
  }

  async function decide(verb, click) {
    if (click.detail > 1) return; // The second click of a double click could land on the next approval.
    failure.textContent = "";
    controls.disabled = editor.disabled = true;
    try {
      const fields = { approval: json(approval.id), why: json(why.value) };
      if (verb === "approve") {
        await check();
        if (editing || rejected) fields.arguments = editing ? editor.value : original;
      }
      if (verb === "deny" || !problem()) return await act(verb, fields);
    } catch (error) {
      failure.textContent = error.status ? error.message : "The server could not be reached, so this may not be recorded. Try again.";
    }
    controls.disabled = editor.disabled = false;
    draw();
    editor.focus();
    controls.scrollIntoView({ block: "nearest" });
  }

  draw();
  if (mayAct) checkSoon();
  return el(
    "section.approval",
    { "aria-label": `Approval of ${approval.name}` },
    el("h2", { title: `Since ${moment(approval.since)}` }, el("code", approval.name), " waits for approval"),
    approval.why && el("p.why", approval.why),
    approval.verdicts.map(({ rule, reason }) => el("p.why", "The rule ", el("code", rule), reason ? ` asks: ${reason}` : " asks for it")),
    shown,
    editor,
    invalid,
    failure,
    mayAct && controls,
  );
}
