// Builds DOM elements. A string only ever becomes a text node, so no data can become markup.

export const $ = (id) => document.getElementById(id);

// el("b.name", {title: "..."}, "text", child). Children that are null, false or "" are left out.
export function el(what, ...parts) {
  const [tag, ...classes] = what.split(".");
  return fill(document.createElement(tag), classes, parts);
}

export function svg(what, ...parts) {
  const [tag, ...classes] = what.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, parts);
}

function fill(node, classes, parts) {
  node.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity)) {
    if (part instanceof Node || typeof part === "string") node.append(part);
    else if (part) {
      for (const [name, value] of Object.entries(part)) {
        if (typeof value === "function") node.addEventListener(name, value);
        else if (value !== null) node.setAttribute(name, value);
      }
    }
  }
  return node;
}

export function put(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

const drawn = new WeakMap();

// Returns true if `node` was last drawn for another value. Skipping a redraw keeps focus and selection.
export function stale(node, value) {
  const key = JSON.stringify(value);
  return drawn.get(node) !== key && Boolean(drawn.set(node, key));
}

// `choices` are pairs of a value and its label. The selection is kept if it is still among them.
export function setOptions(select, choices, chosen = select.value) {
  if (stale(select, choices)) put(select, choices.map(([value, label]) => el("option", { value }, label)));
  select.value = chosen;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}
