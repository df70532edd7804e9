// Keeping the chosen run and step on the page. Events say when to look; the store says what is so.

import { coalesced, get, ofRun, url } from "./api.js";
import { showApprovals } from "./approvals.js";
import { aspect, setMode } from "./camera.js";
import { clearProgress, endProgress, showChain, showProgress } from "./chain.js";
import { showComposer } from "./composer.js";
import { showDiagram } from "./diagram.js";
import { $ } from "./dom.js";
import { showHead } from "./head.js";
import { place } from "./place.js";
import { showStep } from "./step.js";
import { follow, showTimeline } from "./timeline.js";

const MESSAGES = 100; // of a chain, at first
const CHOICES = 100; // flows opened or closed by hand that are remembered
const PACE = 60; // ms between two looks at a busy run

export function showRun(about, changed) {
  let run = null;
  let step = null;
  let asked = null; // the query that gave `step`
  let wishes = null;
  let events = null;
  let behind = true;
  let soon = null;

  const load = coalesced(async () => {
    const id = place.run;
    if (id === null) return listen();
    if (behind || run?.id !== id) {
      behind = false;
      if (!(await loadRun(id))) return;
    }
    const machine = about.machines.find((each) => each.name === run.machine);
    $("undeclared").hidden = Boolean(machine);
    showApprovals(run, about.may_decide, changed);
    showComposer(run, machine, () => (follow(), changed()));
    listen();
    await loadStep(id, showTimeline(run));
    if (place.run !== id) return;
    showHead(run, step, about, machine, changed);
    $("run").ariaBusy = $("run").inert = false;
  });

  async function loadRun(id) {
    const found = await get("run", { run: id }).catch((error) => {
      if (place.run === id && (run?.id !== id || error.status === 404)) showNothing(error.message);
      if (error.status !== 404) throw error;
    });
    if (place.run !== id) return false;
    if (!found) return (run = null), listen(), false;
    if (run?.id !== id || run.started !== found.started) {
      [wishes, asked] = [{ chosen: new Map(), chain: 0, messages: MESSAGES }, null];
      $("run").ariaBusy = true;
      clearProgress(true);
      setMode("follow");
    }
    if (run?.id === id && run.status !== found.status && found.status !== "running") changed(); // for the list
    run = found;
    [$("run").hidden, $("empty").hidden] = [false, true];
    return true;
  }

  async function loadStep(id, number) {
    const keys = (open) => [...wishes.chosen].slice(-CHOICES).filter(([, is]) => is === open).map(([key]) => key).join();
    if (number !== step?.number) wishes.chain = 0;
    const { chain, messages } = wishes;
    const query = { run: id, step: number, open: keys(true), closed: keys(false), aspect: aspect().toFixed(1), chain, messages };
    if (JSON.stringify(query) === asked) return;
    const found = await get("step", query);
    if (place.run !== id) return;
    [step, asked] = [found, JSON.stringify(query)];
    const busy = step.pending.items.some((each) => each.kind === "task");
    if (!busy && number >= (events?.step ?? 0)) clearProgress(); // its task was cancelled
    showDiagram(step.diagram, (key, open) => (wishes.chosen.set(key, open), load()));
    $("diagram").setAttribute("class", step.ended ? (step.outcome === null ? "failed" : "done") : "");
    showStep(step);
    showChain({ ...step, which: chain }, () => ((wishes.messages *= 4), load()));
  }

  // A browser has few connections to one server, so a hidden page gives up its own.
  function listen() {
    const wanted = run?.id === place.run && !run?.ended && !document.hidden ? run?.id : null;
    if (events && events.run === wanted && events.readyState !== EventSource.CLOSED) return;
    events?.close();
    events = wanted ? new EventSource(url(ofRun(wanted, `events?after=${run.step}`))) : null;
    if (!events) return;
    events.run = wanted;
    for (const kind of ["status", "end"]) {
      events.addEventListener(kind, () => (soon ??= setTimeout(() => ((soon = null), refresh()), PACE)));
    }
    events.addEventListener("step", ({ data, target }) => {
      const told = JSON.parse(data);
      target.step = told.number;
      endProgress(told);
    });
    events.addEventListener("progress", ({ data }) => place.step === null && showProgress(JSON.parse(data)));
  }

  function refresh() {
    behind = true;
    return load();
  }

  place.watch(() => {
    if (place.step !== null) clearProgress();
    if (run?.id === place.run) showTimeline(run); // at once, while the step is on its way
    else $("run").inert = true; // so that no click meant for the next run decides on this one
    load();
  });
  $("chains").addEventListener("change", () => ((wishes.chain = Number($("chains").value)), load()));
  addEventListener("resize", load);
  document.addEventListener("visibilitychange", listen);
  return refresh;
}

export function showNothing(why) {
  [$("run").hidden, $("empty").hidden] = [true, false];
  $("empty").textContent = why;
  document.title = "clickpen";
}
