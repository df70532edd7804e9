// Pans and zooms the diagram. The whole diagram is in view until the user moves it, unless it would be illegible.

import { $ } from "./dom.js";

const MARGIN = 10;
const [MIN_LEGIBLE, CLOSE_UP, LARGEST] = [0.4, 0.8, 1.2]; // scales

const picture = $("diagram");
let size = null;
let focus = null;
let mode = "follow"; // or "whole", or "free"
let view = { x: 0, y: 0, scale: 1 };

const wantsAllStates = () => $("all-states").ariaPressed === "true";

// Returns what the server needs to lay out a diagram for this window. With a width, it may leave out states.
export function viewport() {
  const [width, height] = [picture.clientWidth - 2 * MARGIN, picture.clientHeight - 2 * MARGIN];
  const aspect = Math.max(0.2, Math.min(5, width / height || 2)).toFixed(1);
  return { aspect, width: wantsAllStates() ? null : Math.max(0, Math.round(width / 20) * 20) };
}

export function frame(nextSize = size, nextFocus = focus) {
  [size, focus] = [nextSize, nextFocus];
  if (!size) return;
  $("all-states").hidden = !size.abridged && !wantsAllStates();
  if (mode !== "free") {
    const [width, height] = [picture.clientWidth, picture.clientHeight];
    let scale = Math.min(LARGEST, (width - 2 * MARGIN) / size.w, (height - 2 * MARGIN) / size.h);
    if (scale < MIN_LEGIBLE && mode === "follow" && focus) scale = CLOSE_UP;
    const along = (room, length, at) =>
      length * scale <= room
        ? (room - length * scale) / 2
        : Math.min(MARGIN, Math.max(room - length * scale - MARGIN, room / 2 - at * scale));
    view = { x: along(width, size.w, focus?.[0]), y: along(height, size.h, focus?.[1]), scale: Math.max(scale, 0.01) };
  }
  picture.firstChild?.setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
}

export function setMode(next) {
  mode = next;
  frame();
}

export const isFree = () => mode === "free";

export const fit = () => setMode(mode === "whole" ? "follow" : "whole");

export function pan(dx, dy) {
  view = { ...view, x: view.x + dx, y: view.y + dy };
  setMode("free");
}

export function zoom(factor, x = picture.clientWidth / 2, y = picture.clientHeight / 2) {
  const by = Math.max(0.05, Math.min(4, view.scale * factor)) / view.scale;
  view = { x: x - (x - view.x) * by, y: y - (y - view.y) * by, scale: view.scale * by };
  setMode("free");
}

picture.addEventListener("wheel", (event) => {
  event.preventDefault();
  const { left, top } = picture.getBoundingClientRect();
  const turned = Math.max(-25, Math.min(25, event.deltaY));
  if (event.ctrlKey || event.metaKey) zoom(Math.exp(-turned / 100), event.clientX - left, event.clientY - top);
  else pan(-event.deltaX, -event.deltaY);
}, { passive: false });

let dragFrom = null;
picture.addEventListener("pointerdown", (event) => (dragFrom = [event.clientX, event.clientY]));
picture.addEventListener("pointermove", (event) => {
  if (!dragFrom || !event.buttons) return void (dragFrom = null);
  const [dx, dy] = [event.clientX - dragFrom[0], event.clientY - dragFrom[1]];
  if (!picture.hasPointerCapture(event.pointerId) && Math.hypot(dx, dy) < 4) return; // This is a click, not a drag.
  picture.setPointerCapture(event.pointerId);
  dragFrom = [event.clientX, event.clientY];
  pan(dx, dy);
});

picture.addEventListener("keydown", (event) => {
  const by = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] }[event.key];
  if (!by || event.altKey) return;
  event.preventDefault();
  pan(...by);
});

// A flow that is reached with Tab may be out of view.
picture.addEventListener("focusin", ({ target }) => {
  const [outer, inner] = [picture.getBoundingClientRect(), target.getBoundingClientRect()];
  const out = inner.right < outer.left || inner.left > outer.right || inner.bottom < outer.top || inner.top > outer.bottom;
  if (out) pan(outer.left + outer.width / 3 - inner.left, outer.top + outer.height / 3 - inner.top);
});

$("zoom-in").addEventListener("click", () => zoom(1.25));
$("zoom-out").addEventListener("click", () => zoom(0.8));
$("all-states").addEventListener("click", () => {
  $("all-states").ariaPressed = !wantsAllStates();
  setMode(wantsAllStates() ? "whole" : "follow");
});
$("fit").addEventListener("click", fit);
new ResizeObserver(() => frame()).observe(picture);
