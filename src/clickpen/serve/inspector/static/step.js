// Shows one step: what happened, its transitions, its pending work, and the data after it.

import { $, el, put, stale } from "./dom.js";
import { counted, dollars, duration, number } from "./format.js";

export function showStep(step) {
  const { highlights, usage, event, moves, changes, pending, emitted, outcome } = step;
  if (stale($("step"), [step.number, step.time, event, moves, changes, pending])) {
    const moved = moves.items.filter((move) => move.source !== move.target);
    put(
      $("step"),
      section("What happened", highlights, highlight),
      section("Under way", pending, pendingItem),
      moved.length > 0 && section("Transitions", { items: moved }, transition),
      usage?.requests > 0 && section("Cost", { items: [usage] }, cost),
      outcome !== null && section("Result", { items: [outcome] }, value),
      section("Event", { items: [event ?? step.title] }, value),
      section("Changes in data", changes, change),
      section("Emitted", emitted, value),
      moves.items.length > moved.length && el("details", el("summary", "Every event handled"), rows(moves, transition)),
    );
  }
  $("step").dataset.number = step.number;
  if (stale($("data"), step.data)) put($("data"), rows(step.data, flow));
}

const section = (title, some, draw) =>
  some.items.length > 0 && el("section", { "aria-label": title }, el("h2", title), rows(some, draw));

const rows = (some, draw) => [some.items.map(draw), some.more && el("p.more", `Only the first ${some.items.length} are shown.`)];

// Long values are folded to a few lines, and open on a click or with the focus.
const value = (text) => el("code.value", text.length > 150 ? { tabindex: 0 } : null, text);

const highlight = ({ kind, title, text, child, crash, location }) =>
  el(
    `div.happened.${kind}`,
    el("p", child && el("span.tag.child", child), title && el("b", `${title}: `), text),
    crash && el("p.where", crash),
    location && el("p.where", el("code", location)),
  );

const cost = ({ requests, input_tokens: input, output_tokens: output, cached_tokens: cached, dollars: price, models }) =>
  el(
    "p",
    [
      price !== null && dollars(price),
      requests > 1 && counted(requests, "request"),
      `${counted(input, "token")} in${cached ? ` (${number(cached)} cached)` : ""}, ${number(output)} out`,
      ...models,
    ]
      .filter(Boolean)
      .join(" · "),
  );

const pendingItem = ({ kind, name, detail, flow, left }) =>
  el(
    "div.line",
    el(`span.tag.${kind}`, kind),
    el("b", name),
    el("span.detail", { title: detail }, detail),
    left !== null && el("time", `${kind === "task" ? "times out " : ""}in ${duration(left)}`),
    el("span.flow", flow),
  );

const transition = ({ machine, source, target, event }) =>
  el(
    "div.line",
    el("span.move", source !== null && source !== target && `${source} → `, el("b", target)),
    el("span.detail", event ?? "init"),
    el("span.flow", machine),
  );

const change = ({ flow, path, before, after }) =>
  el(
    "div.change",
    el("div.line", el("b", path || "data"), el("span.detail"), el("span.flow", flow)),
    before !== null && el("del", value(before)),
    after !== null && el("ins", value(after)),
  );

const flow = ({ flow, state, fields }) =>
  el(
    "section",
    el("h2", flow, " ", el("span.target", state)),
    el("dl", rows(fields, ([name, text]) => [el("dt", name), el("dd", value(text))])),
  );
