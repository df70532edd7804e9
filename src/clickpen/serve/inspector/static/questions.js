// The card of a question, with the controls that its kind of answer needs. The server checks the answer.

import { json } from "./api.js";
import { el } from "./dom.js";
import { moment } from "./format.js";

export function questionCard({ request: question, mayAct, draft, act }) {
  const { control, call } = question;
  const problem = el("p.problem", { role: "alert" });
  const button = (what, label, answer) => el(what, { click: (event) => send(answer(), event) }, label);
  const controls = el("fieldset", { tabindex: -1 });

  if (control.kind === "choice") {
    controls.append(...control.choices.map(([label, value]) => button("button", label, () => value)));
  } else {
    const input = inputFor(control, call ? "Result" : "Answer", draft.get() ?? control.initial);
    const answer = () => input.answer() ?? json("");
    input.node.addEventListener("input", () => draft.set(input.held()));
    input.node.addEventListener("keydown", (event) => {
      const submits = control.kind === "object" || control.kind === "json" ? event.ctrlKey || event.metaKey : !event.shiftKey;
      if (event.key !== "Enter" || event.isComposing || !submits) return;
      event.preventDefault();
      send(answer(), event);
    });
    controls.append(input.node, button("button.primary", call ? "Send result" : "Answer", answer));
  }
  controls.append(button("button", "Decline", () => "null"));

  async function send(answer, event) {
    if (event.detail > 1) return; // The second click of a double click could land on the next question.
    problem.textContent = "";
    controls.disabled = true;
    try {
      await act("answer", { question: json(question.id), answer });
    } catch (error) {
      problem.textContent = error.message;
      controls.disabled = false;
      event.target.focus();
      problem.scrollIntoView({ block: "nearest" });
    }
  }

  return el(
    "section.approval.question",
    { "aria-label": `Question of ${question.name}` },
    el("h2", { title: `Since ${moment(question.since)}` }, el("code", question.name), call ? " waits for the front end" : " waits for an answer"),
    call ? [el("pre", call), el("p.hint", "The front end runs this tool. You can give a result in its place.")] : el("p.text", question.text),
    question.why && el("p.why", `It is asked again: ${question.why}`),
    mayAct && controls,
    problem,
  );
}

// Returns a control's element, `held()` for its draft, and `answer()` for its JSON text, which is null if it is empty.
function inputFor(control, label, held, isField = false) {
  if (control.kind === "object") return objectInput(control, held);
  if (control.kind === "several") return severalInput(control, label, held);
  const attributes = { "aria-label": label, placeholder: control.hint || (isField ? "" : label) };
  let box;
  if (control.kind === "choice") box = el("select", attributes, [["", ""], ...control.choices].map(([text, value]) => el("option", { value }, text)));
  else if (control.kind === "json") box = el("textarea.json", attributes, { rows: 2, spellcheck: false });
  else if (control.kind === "text" && !isField) box = el("textarea", attributes, { rows: 2 });
  else box = el("input", attributes, { inputmode: control.kind === "number" ? "decimal" : null });
  box.value = held;
  return {
    node: el("div.control", box, control.schema && el("details", el("summary", "Its JSON schema"), el("pre", control.schema))),
    held: () => box.value,
    answer: () => (!box.value.trim() ? null : control.kind !== "text" && isValue(box.value) ? box.value : json(box.value)),
  };
}

// A typed null is sent as text, because a null answer would decline the question.
function isValue(text) {
  try {
    return JSON.parse(text) !== null;
  } catch {
    return false;
  }
}

function severalInput({ choices, required = true }, label, held) {
  const boxes = choices.map(([, value]) => el("input", { type: "checkbox", value, checked: held.includes(value) ? "" : null }));
  const chosen = () => boxes.filter((box) => box.checked).map((box) => box.value);
  return {
    node: el("div.control.several", { role: "group", "aria-label": label }, boxes.map((box, index) => el("label", box, choices[index][0]))),
    held: chosen,
    answer: () => (chosen().length || required ? `[${chosen()}]` : null),
  };
}

function objectInput({ fields }, held) {
  const inputs = fields.map((field, index) => inputFor(field, field.title || field.name, held[index] ?? field.initial, true));
  const rows = fields.map(({ name, title, required, about }, index) =>
    el("div.field", el("b", { title: name }, title || name, !required && el("span.hint", " (optional)")), about && el("p.hint", about), inputs[index].node),
  );
  const pairs = () => fields.map(({ name }, index) => [name, inputs[index].answer()]).filter(([, text]) => text !== null);
  return {
    node: el("div.control", rows),
    held: () => inputs.map((input) => input.held()),
    answer: () => `{${pairs().map(([name, text]) => `${json(name)}:${text}`)}}`,
  };
}
