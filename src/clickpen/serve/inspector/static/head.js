// A run's header: its status, its usage and cost, and the Fork and Stop buttons.

import { coalesced, get, json, post, runPath, showError } from "./api.js";
import { confirmed } from "./dialogs.js";
import { $, el, put, stale } from "./dom.js";
import { counted, dollars, duration, moment, number } from "./format.js";
import { place } from "./place.js";

export function showHead(run, step, about, machine, changed) {
  const status = run.shown_status;
  document.title = `${run.id} · clickpen`;
  $("title").textContent = $("title").title = run.id;
  $("badge").className = `badge ${status === "turn failed" ? "failed" : status}`;
  $("badge").textContent = about.traces ? "finding" : status;
  $("failure").hidden = !run.error || status === "stopped";
  if (stale($("failure"), run.error)) $("failure").textContent = run.error;

  shown = { run, step, about };
  showFacts();
  if (spent.of !== keyOf(shown)) loadSpent();

  $("fork").hidden = !about.may_decide;
  $("fork").disabled = step.ended;
  $("fork").onclick = () => fork(run.id, step.number).then(changed, showError);
  $("cancel").hidden = run.ended || !machine?.served;
  $("cancel").onclick = () => cancel(run.id).then(changed, showError);
}

const keyOf = ({ run, step }) => json([run.id, run.started, step.number]);

let shown = null;
let spent = {};

const loadSpent = coalesced(async () => {
  const [of, { run, step }] = [keyOf(shown), shown];
  if (spent.of === of) return;
  spent = { of, run: run.id, usage: await get("spent", { run: run.id, step: step.number }) };
  showFacts();
});

function showFacts() {
  const { run, step, about } = shown;
  const usage = spent.run === run.id ? spent.usage : {};
  const { requests, failed_requests: failed, input_tokens: input, output_tokens: output, cached_tokens: cached, cache_write_tokens: written } = usage;
  const priced = typeof usage.dollars === "number";
  const facts = [
    ["machine", run.machine],
    // The cost comes early, because a narrow header cuts off the last facts.
    priced && ["cost", dollars(usage.dollars), usage.models.join(", ")],
    !priced && input + output > 0 && ["cost", "unknown", "A model of this run has no known price"],
    ["elapsed", duration(step.time - run.started), about.traces ? null : moment(step.time)],
    requests + failed > 0 && ["requests", failed ? `${number(requests)} answered, ${number(failed)} failed` : number(requests)],
    input + output > 0 && ["tokens", `${number(input)} in, ${number(output)} out`, `${number(cached)} cached, ${number(written)} written to the cache`],
    run.unread > 0 && !run.ended && ["inbox", counted(run.unread, "message"), "Not yet taken by a worker"],
  ].filter(Boolean);
  if (stale($("facts"), facts)) {
    put($("facts"), facts.map(([name, value, title = null]) => el("div", { title }, el("dt", name), el("dd", value))));
  }
}

async function fork(id, step) {
  const consequence = "The copy goes on by itself, with new idempotency keys. Its tools really run, so it may repeat what this run did after that step.";
  if (await confirmed(`Fork from step ${step}?`, consequence, "Fork")) {
    place.go((await post(runPath(id, "fork"), { step: json(step) })).id);
  }
}

async function cancel(id) {
  const consequence =
    "The run ends for good. Its tasks are cancelled, though a tool that has started may still take effect. " +
    "Queued messages are never answered, and calls that wait for approval never run.";
  if (await confirmed("Stop this run?", consequence, "Stop")) {
    await post(runPath(id, "cancel"));
  }
}
