// The list of runs, and its filters.
// While someone may be about to choose a row, the rows keep their places, and only their words change.

import { coalesced, get } from "./api.js";
import { $, el, setOptions, stale } from "./dom.js";
import { ago, counted, number } from "./format.js";
import { List } from "./list.js";
import { place } from "./place.js";

const STATUSES = ["waiting", "turn failed", "call failed", "failed", "parked", "unreadable", "running", "idle", "stopped", "done"];
const TROUBLES = { "turn failed": "Turn failed", "call failed": "A call failed", failed: "Failed", parked: "Parked", unreadable: "Unreadable" };

const DOTS = { "turn failed": "failed", "call failed": "warning" };

const withAge = (runs) => runs.map((run) => ({ ...run, age: ago(run.changed) }));
const noPointer = matchMedia("(hover: none)"); // A finger gives no warning.

export function showRuns(about, whenListed) {
  let order = null; // the filters and the server's time at which the rows got their places

  const list = new List($("runs"), {
    height: 52,
    load: async (offset, limit) => withAge((await get("runs", { ...order, offset, limit })).runs),
    draw: (run) => [
      el(`i.dot.${DOTS[run.status] ?? run.status}`),
      el("b.id", { title: run.id }, run.name ?? run.id),
      el("time", about.traces ? "" : run.age),
      about.traces ? note("", run.error) : describe(run),
    ],
    choose: (run) => place.go(run.id),
    isChosen: (run) => run.id === place.run,
  });

  const isInUse = () => $("sidebar").matches(":hover") || $("runs").matches(":focus") || $("runs").scrollTop > 0 || noPointer.matches;

  const refresh = coalesced(async () => {
    const { filters } = place;
    const found = await get("runs", filters);
    if (filters !== place.filters) return;
    showCounts(found, about);
    if (order && list.cached().length && isInUse()) await updateInPlace(found);
    else {
      order = { ...filters, until: found.time };
      list.replace(withAge(found.runs), found.total);
      $("reorder").hidden = true;
    }
    whenListed(found.runs, Object.values(filters).some(Boolean));
  });

  async function updateInPlace(found) {
    const held = list.cached().map((run) => run.id);
    const unseen = found.runs.filter((run) => !held.includes(run.id)).length;
    $("reorder").hidden = found.total === list.count && found.runs.every((run, index) => run.id === held[index]);
    $("reorder").textContent = unseen ? `Show ${unseen}${unseen === found.runs.length && found.total > unseen ? "+" : ""} new` : "Update";

    const current = new Map(found.runs.map((run) => [run.id, run]));
    const moved = list.visible().filter((run) => !current.has(run.id));
    if (moved.length) {
      const { runs } = await get("runs", { ids: moved.map((run) => run.id).join("\n") });
      for (const run of [...moved.map((run) => ({ ...run, status: "no longer listed" })), ...runs]) current.set(run.id, run);
    }
    list.update((runs) => withAge(runs.map((run) => current.get(run.id) ?? run)));
  }

  function reorder() {
    order = null;
    return refresh();
  }

  // The rows of other filters go at once, so that nobody chooses one just as it is replaced.
  function applyFilters() {
    if (!stale($("filters"), place.filters)) return;
    if ($("search").value.trim() !== place.filters.search) $("search").value = place.filters.search;
    list.replace([], 0);
    reorder();
  }

  $("filters").hidden = about.traces;
  $("filters").addEventListener("input", ({ target }) => {
    place.filter({ ...place.filters, [target.id]: target === $("search") ? target.value.trim() : target.value });
    applyFilters();
  });
  $("search").addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown" && event.key !== "Enter") return;
    $("runs").focus();
    refresh().then(() => list.go(0));
  });
  $("reorder").addEventListener("click", () => reorder().then(() => $("runs").focus()));

  // On a narrow screen, the list opens over the run.
  function open(isOpen) {
    $("show-runs").ariaExpanded = isOpen;
    if (isOpen) reorder();
  }
  $("show-runs").addEventListener("click", () => open($("show-runs").ariaExpanded !== "true"));
  $("runs").addEventListener("click", () => open(false));
  $("runs").addEventListener("keydown", ({ key }) => (key === "Enter" || key === "Escape") && open(false));
  $("new").addEventListener("click", () => open(false));

  place.watch(() => (applyFilters(), list.render()));
  applyFilters();
  return {
    refresh,
    reorder,
    find: () => (open(true), $("search").focus()),
    move: (by) => ($("runs").focus(), list.move(by)),
  };
}

const note = (kind, text) => el(`span.about.${kind}`, { title: text }, text);

function describe({ status, state, machine, waits, asks, error }) {
  if (status === "waiting") return note("waits", waits ? `${waits} waits for approval` : asks);
  if (status in TROUBLES && error) return note("trouble", `${TROUBLES[status]}: ${error}`);
  return note("", [...new Set([status, state, machine])].join(" · "));
}

function showCounts({ statuses, states, total }, about) {
  choices("status", "Any status", STATUSES.filter((status) => statuses[status]).map((status) => [status, statuses[status]]));
  choices("state", "Any state", states);
  $("count").textContent = counted(total, about.traces ? "finding" : "run");
  $("show-runs").textContent = about.traces ? "Findings" : `Runs${statuses.waiting ? `, ${number(statuses.waiting)} waiting` : ""}`;
}

function choices(filter, any, counts) {
  const chosen = place.filters[filter];
  const kept = chosen && !counts.some(([name]) => name === chosen) ? [[chosen, 0]] : [];
  setOptions($(filter), [["", any], ...[...counts, ...kept].map(([name, count]) => [name, `${name} (${number(count)})`])], chosen);
}
