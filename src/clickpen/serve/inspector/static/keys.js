// Keyboard shortcuts and their help list. No shortcut changes a run.

import { $, el, put } from "./dom.js";

// Each binding is [keys, description, action].
export function bind(bindings) {
  const NAMES = { ArrowLeft: "←", ArrowRight: "→" };
  put($("bindings"), bindings.map(([keys, words]) => [el("dt", keys.map((key) => el("kbd", NAMES[key] ?? key))), el("dd", words)]));
  addEventListener("keydown", (event) => {
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || event.target.closest("dialog")) return;
    if (event.target.matches("input, textarea, select")) return void (event.key === "Escape" && event.target.blur());
    const action = bindings.find(([keys]) => keys.includes(event.key))?.[2];
    if (!action) return;
    event.preventDefault();
    action();
  });
}
