// The dialogs that start a run and that confirm an irreversible action.

import { checkedJson, get, json, post } from "./api.js";
import { $, setOptions } from "./dom.js";
import { draft } from "./drafts.js";

export function confirmed(question, consequence, verb) {
  [$("question").textContent, $("consequence").textContent, $("yes").textContent] = [question, consequence, verb];
  $("confirm").returnValue = "";
  $("confirm").showModal();
  return new Promise((resolve) => {
    $("confirm").addEventListener("close", () => resolve($("confirm").returnValue === "yes"), { once: true });
  });
}

export function setUpStartDialog(machines, started) {
  const form = $("starter").querySelector("form");
  const problem = form.querySelector(".problem");
  const { machine, run, input, open } = form.elements;
  const inputDraft = () => draft("input", machine.value);
  const idDraft = draft("id");
  const example = () => machines.find((item) => item.name === machine.value).input;

  function chosen() {
    input.value = inputDraft().get() ?? example() ?? "";
    input.classList.toggle("json", example() !== null);
    input.parentNode.hidden = example() === "null";
  }

  function showProblem(text, isTaken = false) {
    problem.textContent = text;
    open.hidden = !isTaken;
  }

  function close(id) {
    idDraft.set(null);
    $("starter").close();
    started(id);
  }

  // The route that starts a run also accepts a used id, so that a program can resend its request.
  async function start(id) {
    const used = id && (await get("run", { run: id }).catch((error) => (error.status === 404 ? null : Promise.reject(error))));
    if (used) {
      open.onclick = () => close(used.id);
      return showProblem(`There is already a run with the id ${id}, so nothing was started. Choose another id, or open that run.`, true);
    }
    const value = example() === null ? json(input.value) : checkedJson(input.value);
    const created = await post("runs", { machine: json(machine.value), id: json(id || null), input: value });
    inputDraft().set(null);
    close(created.id);
  }

  if (!machines.length) return;
  input.addEventListener("input", () => inputDraft().set(input.value || null));
  run.addEventListener("input", () => (idDraft.set(run.value), showProblem("")));
  setOptions(machine, machines.map(({ name }) => [name, name]));
  machine.parentNode.hidden = machines.length === 1;
  machine.addEventListener("change", chosen);
  $("new").hidden = false;
  $("new").addEventListener("click", () => {
    run.value = idDraft.get() ?? "";
    showProblem("");
    chosen();
    $("starter").showModal();
  });
  form.querySelector("[type=button]").addEventListener("click", () => $("starter").close());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    event.submitter.disabled = true;
    await start(run.value.trim()).catch((error) => showProblem(error.message.replace(/^body\./, "")));
    event.submitter.disabled = false;
  });
}
