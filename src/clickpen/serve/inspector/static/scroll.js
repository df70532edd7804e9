// Keeps the chain's pane at its end as it grows, unless the user has scrolled up.

import { $ } from "./dom.js";

const pane = $("talk");
let atEnd = true;
let lastTop = 0;

export function withAutoScroll(change) {
  change();
  if (atEnd) pane.scrollTop = pane.scrollHeight;
}

export function scrollToEnd() {
  atEnd = true;
}

// The pane may grow between a scroll and its event, so only a move upward leaves the end.
pane.addEventListener("scroll", () => {
  atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40 || (atEnd && pane.scrollTop >= lastTop);
  lastTop = pane.scrollTop;
});

const observer = new ResizeObserver(() => withAutoScroll(() => {})); // An image has no height until it loads.
for (const node of [pane, $("chain"), $("outside")]) observer.observe(node);
