// Draws the server's diagram layout as SVG.

import { frame, isFree, pan } from "./camera.js";
import { $, put, stale, svg } from "./dom.js";

const CORNER = 6;
const ARROWHEAD = 7;

// toggle(key, open) is called when the user opens or closes a flow.
export function showDiagram(root, toggle) {
  const picture = $("diagram");
  if (!stale(picture, root)) return;
  const focused = picture.contains(document.activeElement) && document.activeElement.dataset.key;
  const before = isFree() ? positions(picture) : new Map();
  put(picture, svg("g.view", box(root, toggle)));
  frame(root, centre(root)?.at);
  // A new layout moves everything. The view that the user chose stays on the box just toggled, or else on the most central one.
  const after = positions(picture);
  const kept = [...before.keys()].filter((key) => after.has(key));
  const anchor = kept.includes(focused) ? focused : kept.sort((a, b) => Math.hypot(...before.get(a)) - Math.hypot(...before.get(b)))[0];
  if (anchor) pan(...before.get(anchor).map((at, axis) => at - after.get(anchor)[axis]));
  if (focused) picture.querySelector(`[data-key="${focused}"]`)?.focus({ preventScroll: true });
}

// Returns where each flow's title is, by its key, in pixels from the middle of the picture.
function positions(picture) {
  const { x, y, width, height } = picture.getBoundingClientRect();
  return new Map([...picture.querySelectorAll("[data-key]")].map((title) => {
    const { left, top } = title.getBoundingClientRect();
    return [title.dataset.key, [left - x - width / 2, top - y - height / 2]];
  }));
}

const placed = ({ x = 0, y = 0 }) => ({ transform: `translate(${x} ${y})` });

function box(shape, toggle) {
  const { key, title, open, w, h, indent = 0 } = shape;
  const top = indent && 26; // An indented title shares a line with its state's name.
  const flip = () => toggle(key, !open);
  const button = key && {
    role: "button",
    tabindex: 0,
    "data-key": key,
    "aria-expanded": open,
    "aria-label": title,
    click: flip,
    keydown: (event) => (event.key === "Enter" || event.key === " ") && (event.preventDefault(), flip()),
  };
  return svg(
    `g.box.${open ? "open" : "closed"}.${shape.live ? "live" : ""}.${key ? "" : "root"}`,
    placed(shape),
    svg("rect", { y: top, width: w, height: h - top, rx: 6 }),
    svg(
      "g.title",
      button,
      placed({ x: indent }),
      svg("rect", { width: shape.least ?? w, height: 24, rx: 6 }),
      key && svg("path", { d: open ? "M9 10.5l3.5 3.5l3.5 -3.5" : "M11 8.5l3.5 3.5l-3.5 3.5" }),
      svg("text", { x: key ? 23 : 10, y: 16.5 }, title),
    ),
    (shape.edges ?? []).toSorted((a, b) => a.taken - b.taken).map(edge),
    (shape.nodes ?? []).map((item) => node(item, toggle)),
  );
}

function node(shape, toggle) {
  const { name, text, here, w, h } = shape;
  const inside = shape.boxes.map((item) => box(item, toggle));
  if (shape.start) return svg("circle.start", placed(shape), { cx: w / 2, cy: h / 2, r: w / 2 });
  if (name === undefined) return svg("g", placed(shape), inside);
  return svg(
    `g.state.${here ? "here" : ""}.${inside.length ? "outer" : "leaf"}`,
    placed(shape),
    { role: "group", "aria-label": name, "aria-current": here ? "true" : null },
    svg("rect", { width: w, height: h, rx: 9 }, svg("title", name)),
    svg("text", inside.length ? { x: 12, y: 21 } : { x: w / 2, y: 21 }, text),
    inside,
  );
}

function edge({ points, taken, label, at }) {
  const [tip, before] = [points.at(-1), points.at(-2)];
  let path = `M${points[0]}`;
  for (let i = 1; i < points.length - 1; i++) {
    path += `L${toward(points[i], points[i - 1], CORNER)}Q${points[i]} ${toward(points[i], points[i + 1], CORNER)}`;
  }
  const angle = (Math.atan2(tip[1] - before[1], tip[0] - before[0]) * 180) / Math.PI;
  return svg(
    `g.edge.${taken ? "taken" : ""}`,
    svg("path.shaft", { d: `${path}L${toward(tip, before, ARROWHEAD - 2)}` }),
    svg("path.tip", { d: `M0 0L${-ARROWHEAD} -3.6V3.6Z`, transform: `translate(${tip}) rotate(${angle})` }),
    label && svg("text", { x: at[0], y: at[1] + 4 }, label),
  );
}

// Returns the point `distance` along the segment, but no further than halfway.
function toward([x, y], [toX, toY], distance) {
  const part = Math.min(0.5, distance / (Math.hypot(toX - x, toY - y) || 1));
  return [x + (toX - x) * part, y + (toY - y) * part];
}

// Finds the centre of the innermost active state.
function centre(shape, left = 0, top = 0, depth = 0) {
  const [x, y] = [left + (shape.x ?? 0), top + (shape.y ?? 0)];
  const inner = (shape.nodes ?? shape.boxes ?? []).map((item) => centre(item, x, y, depth + 1));
  const own = shape.here ? { at: [x + shape.w / 2, y + shape.h / 2], depth } : null;
  return inner.reduce((best, item) => (item && item.depth > (best?.depth ?? -1) ? item : best), own);
}
