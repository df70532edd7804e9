// The dialogs that start a run and that confirm an irreversible action.

import { checkedJson, json, post } from "./api.js";
import { $, setOptions } from "./dom.js";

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
  const { machine, run, input } = form.elements;
  const example = () => machines.find((item) => item.name === machine.value).input;

  function chosen() {
    input.value = example() ?? "";
    input.classList.toggle("json", example() !== null);
    input.parentNode.hidden = example() === "null";
  }

  if (!machines.length) return;
  setOptions(machine, machines.map(({ name }) => [name, name]));
  machine.parentNode.hidden = machines.length === 1;
  machine.addEventListener("change", chosen);
  $("new").hidden = false;
  $("new").addEventListener("click", () => {
    run.value = problem.textContent = "";
    chosen();
    $("starter").showModal();
  });
  form.querySelector("[type=button]").addEventListener("click", () => $("starter").close());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    event.submitter.disabled = true;
    try {
      const { id } = await post("runs", {
        machine: json(machine.value),
        id: json(run.value.trim() || null),
        input: example() === null ? json(input.value) : checkedJson(input.value),
      });
      $("starter").close();
      started(id);
    } catch (error) {
      problem.textContent = error.message;
    }
    event.submitter.disabled = false;
  });
}
