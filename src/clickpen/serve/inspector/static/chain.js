// Shows a chain as a chat, with its memory and the messages that it does not have.

import { $, el, put, setOptions, stale } from "./dom.js";
import { counted } from "./format.js";
import { message } from "./message.js";
import { paragraph } from "./paragraph.js";
import { showStreamsOf } from "./progress.js";
import { withAutoScroll } from "./scroll.js";

// `run` tells one run from another. `fileUrl` returns the address of one of this step's files.
export function showChain({ chain, chains, chain_ids: ids, outside, streams }, run, fileUrl, showEarlier) {
  setOptions($("chains"), chains.map((title, index) => [ids[index], title]), chain?.id);
  $("chains").classList.toggle("none", !chains.length);
  showTab(chosenTab ?? (chain ? "chain" : "data"));
  showAbout(chain ?? { memory: [] });
  const draw = (item) => {
    if (item.hint) return el("p.hint", item.hint);
    if (item.divider) return el("p.divider", item.divider);
    if (item.earlier) return el("button", { click: showEarlier }, `Show more of the ${counted(item.earlier, "earlier message")}`);
    return message(item, fileUrl);
  };
  withAutoScroll(() => {
    update($("chain"), chain ? items(chain) : [{ hint: "There is no chain at this step." }], [run, chain?.child], draw);
    update($("outside"), outside, run, draw);
    showStreamsOf(streams);
  });
}

const items = (chain) => [
  chain.facts.length > 0 && { hint: chain.facts.join(" · ") },
  chain.system && { role: "system", text: chain.system },
  chain.earlier > 0 && { earlier: chain.earlier },
  ...chain.messages,
  chain.opening && { role: "assistant", text: chain.opening, label: "the reply must begin" },
  !chain.system && !chain.messages.length && { hint: "No messages yet." },
  ...(chain.reply ? [{ divider: "The model replied" }, chain.reply] : []),
].filter(Boolean);

const keys = new WeakMap();

// Draws only the items that are new, so the others keep their layout, images and selection.
function update(parent, wanted, scope, draw) {
  const old = Map.groupBy(parent.children, (node) => keys.get(node));
  const nodes = wanted.map((item) => {
    const key = JSON.stringify([scope, item], (name, value) => (name === "number" ? null : value)); // A file's number changes.
    const node = old.get(key)?.shift() ?? draw(item);
    keys.set(node, key);
    return node;
  });
  for (const node of [...old.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function showAbout({ child, holder, memory }) {
  if (!stale($("chain-about"), [child, holder, memory])) return;
  const open = $("chain-about").querySelector("[open]") ? "" : null;
  const values = memory.map(({ title, text }) => [el("h3", title), paragraph(text)]);
  put(
    $("chain-about"),
    child && el("p", "The chain of the child ", el("b", child)),
    holder && el("p", el("b", holder), " holds the conversation"),
    memory.length > 0 && el("details", { open }, el("summary", `Memory: ${memory.map(({ title }) => title).join(", ")}`), values),
  );
}

let chosenTab = null; // Until the user picks a tab, the data is shown if there is no chain.

function showTab(tab) {
  [$("show-chain").ariaPressed, $("show-data").ariaPressed] = [tab === "chain", tab === "data"];
  $("talk").hidden = $("chain-about").hidden = $("chains").hidden = tab !== "chain";
  $("data").hidden = tab !== "data";
}

for (const tab of ["chain", "data"]) $(`show-${tab}`).addEventListener("click", () => showTab((chosenTab = tab)));
