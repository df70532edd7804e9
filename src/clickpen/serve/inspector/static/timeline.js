// The run's steps, and the controls that move through them.

import { coalesced, get, showError } from "./api.js";
import { $, el, stale } from "./dom.js";
import { counted, dollars, duration, moment, number } from "./format.js";
import { List } from "./list.js";
import { place } from "./place.js";

let run = null;
let shown = null;

const current = () => Math.max(run.first, Math.min(place.step ?? run.step, run.step));

// The view stays at a chosen step, even the latest. A move past the end follows the run.
export function goTo(step) {
  if (run && Number.isFinite(step)) place.go(run.id, step > run.step ? null : Math.max(run.first, Math.round(step)));
}

export const stepBy = (by) => run && goTo(current() + by);

export const follow = () => run && place.go(run.id);

// A narrow row keeps the price, and drops the tokens before it.
function cost({ tokens, dollars: price }) {
  if (!price) return tokens > 0 && el("span.cost", counted(tokens, "token"));
  return el("span.cost", el("span.tokens", `${counted(tokens, "token")}, `), dollars(price));
}

const failuresAround = (step) => get("failures", { run: run.id, step });

// `which` is "previous" or "next". The shown answer may be for an earlier step, so this asks again.
export async function goToFailure(which) {
  if (!run) return;
  const { id } = run;
  const step = (await failuresAround(current()).catch(showError))?.[which];
  if (step && place.run === id) place.go(id, step);
}

const showFailures = coalesced(async () => {
  const [{ id, started, step: last }, step] = [run, current()];
  if (!stale($("failures"), [id, started, last, step])) return;
  const { count, position, previous, next } = await failuresAround(step).catch((error) => {
    stale($("failures"), null); // The next poll asks again.
    throw error;
  });
  if (run.id !== id) return;
  $("failures").hidden = count === 0;
  $("failure-count").textContent = position ? `failure ${number(position)} of ${number(count)}` : counted(count, "failure");
  $("previous-failure").disabled = previous === null;
  $("next-failure").disabled = next === null;
});

const list = new List($("timeline"), {
  height: 28,
  load: (offset, limit) => get("steps", { run: run.id, first: run.first + offset, limit }),
  draw: (step) => [
    el("span.number", String(step.number)),
    el(`i.dot.${step.kind}`),
    step.child && el("span.tag.child", { title: step.child }, step.child),
    el("span.what", { title: `${step.title} ${step.detail}` }, el("b", step.title), " ", el("bdi", step.detail)),
    cost(step),
    step.state && el("span.target", step.state),
    el("time", { title: moment(step.time) }, step.after ? `+${duration(step.after)}` : ""),
  ],
  choose: (step) => goTo(step.number),
  isChosen: (step) => step.number === current(),
});

// Load the rows before scrolling. Otherwise the view of a busy run stays ahead of them, and blank.
const scrollToLatest = coalesced(async () => {
  const [{ id }, index] = [run, run.step - run.first];
  await list.ensureLoaded(index);
  if (place.step === null && run.id === id) list.reveal(index);
});

// Returns the number of the step to show.
export function showTimeline(next) {
  const before = run;
  run = next;
  if (before?.id !== run.id || before.started !== run.started || before.first !== run.first) {
    list.clear();
    shown = null;
    $("failures").hidden = true;
    stale($("failures"), null);
  }
  const step = current();
  list.count = run.step - run.first + 1;
  if (step !== shown && place.step === null) scrollToLatest();
  else if (step !== shown) list.reveal(step - run.first);
  list.refresh(before?.step === run.step ? Infinity : (before?.step ?? 0) - run.first + 1);
  for (const input of [$("slider"), $("number")]) {
    Object.assign(input, { min: run.first, max: run.step });
    const typing = input === document.activeElement && input === $("number") && place.step === null;
    if (step !== shown && !typing) input.value = step;
  }
  shown = step;
  place.setLatest(run.id, run.step);
  $("missing").hidden = (place.step ?? step) === step;
  $("missing").textContent = `Step ${place.step} ${place.step < run.first ? "has been pruned" : "does not exist"}. This is step ${step}.`;
  $("last").textContent = `of ${number(run.step)}`;
  $("live").ariaPressed = place.step === null;
  $("live").textContent = run.ended ? "End" : "Live";
  showFailures();
  return step;
}

$("back").addEventListener("click", () => stepBy(-1));
$("forward").addEventListener("click", () => stepBy(1));
$("previous-failure").addEventListener("click", () => goToFailure("previous"));
$("next-failure").addEventListener("click", () => goToFailure("next"));
$("live").addEventListener("click", follow);
$("slider").addEventListener("input", () => goTo($("slider").valueAsNumber));
$("number").addEventListener("blur", () => run && ($("number").value = current()));
$("number").addEventListener("change", () => goTo($("number").valueAsNumber));
