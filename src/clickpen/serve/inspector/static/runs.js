// The list of runs, and its filters.

import { coalesced, get } from "./api.js";
import { $, el, setOptions } from "./dom.js";
import { ago, counted, number } from "./format.js";
import { List } from "./list.js";
import { place } from "./place.js";

const STATUSES = ["waiting", "parked", "unreadable", "running", "idle", "failed", "done"];

const filters = () => ({ search: $("search").value.trim(), status: $("status").value, state: $("state").value });
const withAge = (runs) => runs.map((run) => ({ ...run, age: ago(run.changed) }));

export function showRuns(about, whenListed) {
  const list = new List($("runs"), {
    height: 52,
    load: async (offset, limit) => withAge((await get("runs", { ...filters(), offset, limit })).runs),
    draw: (run) => [
      el(`i.dot.${run.waits || run.asks ? "waiting" : run.status}`),
      el("b.id", { title: run.id }, run.name ?? run.id),
      el("time", about.traces ? "" : run.age),
      run.waits || run.asks
        ? el("span.about.waits", run.waits ? `Waits for approval: ${run.waits}` : run.asks)
        : el("span.about", about.traces ? run.error : describe(run)),
    ],
    choose: (run) => place.go(run.id),
    isChosen: (run) => run.id === place.run,
  });

  const refresh = coalesced(async () => {
    const query = filters();
    const found = await get("runs", query);
    if (JSON.stringify(query) !== JSON.stringify(filters())) return;
    const statuses = STATUSES.map((status) => [status, found.statuses[status] ?? 0]);
    choices($("status"), "Any status", statuses.filter(([, count]) => count));
    choices($("state"), "Any state", found.states);
    $("count").textContent = counted(found.total, about.traces ? "finding" : "run");
    list.count = found.total;
    list.setPage(withAge(found.runs));
    list.refresh(found.runs.length);
    whenListed(found.runs, Object.values(query).some(Boolean));
  });

  $("filters").hidden = about.traces;
  $("filters").addEventListener("input", () => {
    list.clear();
    refresh();
  });
  $("search").addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown" && event.key !== "Enter") return;
    $("runs").focus();
    refresh().then(() => list.go(0));
  });
  place.watch(() => list.render());
  return { refresh, move: (by) => list.move(by) };
}

const describe = ({ status, state, machine }) => [...new Set([status, state, machine])].join(" · ");

function choices(select, any, counts) {
  const kept = select.value && !counts.some(([name]) => name === select.value) ? [[select.value, 0]] : [];
  setOptions(select, [["", any], ...[...counts, ...kept].map(([name, count]) => [name, `${name} (${number(count)})`])]);
}
