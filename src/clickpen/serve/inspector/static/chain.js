// Shows a chain of messages.

import { $, el, put, setOptions, stale } from "./dom.js";
import { counted } from "./format.js";
import { paragraph } from "./paragraph.js";
import { withAutoScroll } from "./scroll.js";

const ROLE_LABELS = { result: "tool result", error: "tool error" };

export function showChain({ chain, chains, which, refusal }, showEarlier) {
  setOptions($("chains"), chains.map((title, index) => [index, title]), which);
  $("chains").classList.toggle("none", !chains.length);
  showTab(chosenTab ?? (chain ? "chain" : "data"));
  if (!stale($("chain"), [chain, refusal])) return;
  withAutoScroll(() =>
    put(
      $("chain"),
      chain ? messages(chain, showEarlier) : el("p.hint", "There is no chain at this step."),
      refusal && message({ role: "error", text: refusal }, "the turn failed"),
    ),
  );
}

const messages = (chain, showEarlier) => [
  chain.facts.length > 0 && el("p.hint", chain.facts.join(" · ")),
  chain.system && message({ role: "system", text: chain.system }),
  chain.earlier > 0 && el("button", { click: showEarlier }, `Show more of the ${counted(chain.earlier, "earlier message")}`),
  chain.messages.map((item) => message(item)),
  chain.opening && message({ role: "assistant", text: chain.opening }, "the reply must begin"),
  !chain.system && !chain.messages.length && el("p.hint", "No messages yet."),
  chain.reply && [el("p.divider", "The model replied"), message(chain.reply)],
];

const message = ({ role, text, id, calls = [], extras = [] }, label = ROLE_LABELS[role] ?? role) =>
  el(
    `article.message.${role}`,
    el("h3", label, id && el("span", id)),
    text && paragraph(text),
    calls.map((call) => el("code.call", { title: call.id }, el("b", call.name), el("bdi", call.arguments))),
    extras.map((extra) => el("span.tag", extra)),
  );

let chosenTab = null; // Until the user picks a tab, the data is shown if there is no chain.

function showTab(tab) {
  [$("show-chain").ariaPressed, $("show-data").ariaPressed] = [tab === "chain", tab === "data"];
  $("talk").hidden = $("chains").hidden = tab !== "chain";
  $("data").hidden = tab !== "data";
}

for (const tab of ["chain", "data"]) $(`show-${tab}`).addEventListener("click", () => showTab((chosenTab = tab)));
