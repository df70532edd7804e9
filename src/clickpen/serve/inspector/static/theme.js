// The light or dark theme. It follows the system until the user switches it.

const KEY = "clickpen-theme";
const root = document.documentElement;
const system = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

root.dataset.theme = localStorage.getItem(KEY) ?? "";

export function switchTheme() {
  const next = (root.dataset.theme || system()) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system() ? "" : next;
  localStorage.setItem(KEY, root.dataset.theme);
}
