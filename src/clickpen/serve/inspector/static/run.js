// Keeps the selected run and step up to date. Events only trigger a reload: the data comes from the store.

import { coalesced, get, runPath, url } from "./api.js";
import { setMode, viewport } from "./camera.js";
import { showCards } from "./cards.js";
import { showChain } from "./chain.js";
import { showComposer } from "./composer.js";
import { showDiagram } from "./diagram.js";
import { $ } from "./dom.js";
import { showHead } from "./head.js";
import { place } from "./place.js";
import { PROGRESS_KINDS, clearProgress, endProgress, showProgress } from "./progress.js";
import { scrollToEnd } from "./scroll.js";
import { showStep } from "./step.js";
import { follow, showTimeline } from "./timeline.js";

const MESSAGES = 100; // shown of a chain at first
const MAX_TOGGLES = 100; // remembered flows that the user has opened or closed
const THROTTLE = 60; // ms between reloads of a busy run

export function showRun(about, changed) {
  let run = null;
  let step = null;
  let lastQuery = null; // the query that gave `step`
  let options = null;
  let events = null;
  let outdated = true;
  let reloadTimer = null;

  const load = coalesced(async () => {
    const id = place.run;
    if (id === null) return listen();
    if (outdated || run?.id !== id) {
      outdated = false;
      if (!(await loadRun(id))) return;
    }
    const machine = about.machines.find((item) => item.name === run.machine);
    $("undeclared").hidden = Boolean(machine);
    showCards(run, about, changed);
    showComposer(run, machine, () => (follow(), changed()));
    listen();
    await loadStep(id, showTimeline(run));
    if (place.run !== id) return;
    showHead(run, step, about, machine, changed);
    $("run").ariaBusy = $("run").inert = false;
  });

  async function loadRun(id) {
    const found = await get("run", { run: id }).catch((error) => {
      if (place.run === id && (run?.id !== id || error.status === 404)) showPlaceholder(error.message);
      if (error.status !== 404) throw error;
    });
    if (place.run !== id) return false;
    if (!found) return (run = null), listen(), false;
    if (run?.id !== id || run.started !== found.started) {
      [options, lastQuery] = [{ expanded: new Map(), chain: "", messages: MESSAGES }, null];
      $("run").ariaBusy = true;
      clearProgress();
      scrollToEnd();
      setMode("follow");
    }
    if (run?.id === id && run.status !== found.status && found.status !== "running") changed(); // Refresh the list of runs.
    run = found;
    [$("run").hidden, $("empty").hidden] = [false, true];
    return true;
  }

  async function loadStep(id, number) {
    const keys = (open) => [...options.expanded].slice(-MAX_TOGGLES).filter(([, is]) => is === open).map(([key]) => key).join();
    const { chain, messages } = options;
    const query = { run: id, step: number, open: keys(true), closed: keys(false), ...viewport(), chain, messages };
    const asked = JSON.stringify([query, run.unread]); // The latest step also shows the inbox.
    if (asked === lastQuery) return;
    const found = await get("step", query);
    if (place.run !== id) return;
    [step, lastQuery] = [found, asked];
    const busy = step.pending.items.some((item) => item.kind === "task");
    if (!busy && number >= (events?.step ?? 0)) clearProgress(); // The task was cancelled.
    showDiagram(step.diagram, (key, open) => (options.expanded.set(key, open), load()));
    $("diagram").setAttribute("class", step.ending);
    showStep(step);
    const fileUrl = (file) => url(`inspector/file?${new URLSearchParams({ run: id, step: number, chain, messages, number: file })}`);
    showChain(step, id, fileUrl, () => ((options.messages *= 4), load()));
  }

  // A browser allows few connections to one server, so a hidden page closes its event stream.
  function listen() {
    const wanted = run?.id === place.run && !run?.ended && !document.hidden ? run?.id : null;
    if (events && events.run === wanted && events.readyState !== EventSource.CLOSED) return;
    events?.close();
    events = wanted ? new EventSource(url(runPath(wanted, `events?after=${run.step}`))) : null;
    if (!events) return;
    events.run = wanted;
    for (const kind of ["status", "end"]) {
      events.addEventListener(kind, () => (reloadTimer ??= setTimeout(() => ((reloadTimer = null), refresh()), THROTTLE)));
    }
    events.addEventListener("step", ({ data, target }) => {
      const body = JSON.parse(data);
      target.step = body.number;
      endProgress(body);
    });
    for (const kind of PROGRESS_KINDS) {
      events.addEventListener(kind, ({ data }) => place.step === null && showProgress(kind, JSON.parse(data)));
    }
  }

  function refresh() {
    outdated = true;
    return load();
  }

  place.watch(() => {
    if (place.step !== null) clearProgress();
    if (run?.id === place.run) showTimeline(run); // Do not wait for the step to load.
    else $("run").inert = true; // A click meant for the next run must not decide on this one.
    load();
  });
  $("chains").addEventListener("change", () => ((options.chain = $("chains").value), load()));
  $("all-states").addEventListener("click", load);
  addEventListener("resize", load);
  document.addEventListener("visibilitychange", listen);
  return refresh;
}

export function showPlaceholder(why) {
  [$("run").hidden, $("empty").hidden] = [true, false];
  $("empty").textContent = why;
  document.title = "clickpen";
}
