// The entry point, which connects the page's parts and polls the server.

import { get } from "./api.js";
import { fit, zoom } from "./camera.js";
import { setUpStartDialog } from "./dialogs.js";
import { $ } from "./dom.js";
import { bind } from "./keys.js";
import { place } from "./place.js";
import { showPlaceholder, showRun } from "./run.js";
import { showRuns } from "./runs.js";
import { switchTheme } from "./theme.js";
import { follow, goTo, goToFailure, stepBy } from "./timeline.js";

const POLL = 2000; // ms

function start(about) {
  const served = about.machines.filter((item) => item.served);
  const refresh = () => Promise.all([runs.refresh(), refreshRun()]);
  const refreshRun = showRun(about, refresh);
  const runs = showRuns(about, (first, filtered) => {
    if (place.run !== null) return;
    if (first.length) place.go(first[0].id, null, { replace: true });
    else showPlaceholder(filtered ? "No run matches." : `There are no runs yet.${served.length ? " Start one with New run." : ""}`);
  });
  setUpStartDialog(served, async (id) => {
    place.go(id);
    await Promise.all([runs.reorder(), refreshRun()]);
    $("message").focus();
  });

  const help = () => $("help").showModal();
  $("keys").addEventListener("click", help);
  $("theme").addEventListener("click", switchTheme);
  bind([
    [["k", "ArrowLeft"], "The step before", () => stepBy(-1)],
    [["j", "ArrowRight"], "The step after", () => stepBy(1)],
    [["p"], "The failure before", () => goToFailure("previous")],
    [["n"], "The failure after", () => goToFailure("next")],
    [["g"], "The first step", () => goTo(1)],
    [["l"], "Follow the latest step", follow],
    [["["], "The run above", () => runs.move(-1)],
    [["]"], "The run below", () => runs.move(1)],
    [["/"], "Find a run", runs.find],
    [["m"], "Write a message", () => $("message").focus()],
    [["a"], "Go to what waits for a person", () => $("approvals").querySelector("fieldset :is(input, textarea, select), fieldset[tabindex]:not(:has(.control))")?.focus()],
    [["d"], "Chain or data", () => $($("data").hidden ? "show-data" : "show-chain").click()],
    [["+", "="], "Zoom in", () => zoom(1.25)],
    [["-"], "Zoom out", () => zoom(0.8)],
    [["f"], "Fit the diagram, or keep to the current state", fit],
    [["t"], "Light or dark", switchTheme],
    [["?"], "These keys", help],
  ]);

  const poll = () => document.hidden || refresh();
  document.addEventListener("visibilitychange", poll);
  setInterval(poll, POLL);
  refresh();
}

get("about").then(start, (error) => showPlaceholder(error.message));
