// A list box of any length: only the rows in view exist, and their pages are fetched on demand.

import { showError } from "./api.js";
import { el, put, stale } from "./dom.js";

const PAGE = 100;
const MARGIN = 5; // rows beyond the edges
const MAX_CACHED_PAGES = 30;

export class List {
  #pages = new Map(); // each {items, fresh}
  #loading = 0;
  #generation = 0;
  #count = 0;
  #cursor = -1;

  // load(offset, limit) fetches items, draw(item) returns a row's children, and choose(item, index) opens one.
  // A row is selected if isChosen(item).
  constructor(node, { height, load, draw, choose, isChosen }) {
    Object.assign(this, { node, height, load, draw, choose, isChosen });
    this.rows = el("div.rows");
    node.append(this.rows);
    node.classList.add("list");
    node.tabIndex = 0;
    node.role = "listbox";
    node.addEventListener("scroll", () => this.render());
    node.addEventListener("keydown", (event) => this.#key(event));
    // The listener is on the list, because a row may be redrawn between a press and its release.
    node.addEventListener("click", (event) => {
      const index = Math.floor((event.clientY - this.rows.getBoundingClientRect().top) / height);
      if (this.rows.contains(event.target)) this.go(index);
    });
    new ResizeObserver(() => this.render()).observe(node);
  }

  clear() {
    this.#generation += 1;
    this.#pages.clear();
    this.#cursor = -1;
    this.node.scrollTop = 0;
  }

  get count() {
    return this.#count;
  }

  set count(count) {
    this.#count = count;
    this.rows.style.height = `${count * this.height}px`;
  }

  // Starts again at the top, with a first page that has already been fetched.
  replace(items, count) {
    this.clear();
    this.count = count;
    this.#setPage(items, 0);
    this.render();
  }

  // change(items) returns new items for the same places.
  update(change) {
    for (const page of this.#pages.values()) page.items = change(page.items);
    this.render();
  }

  cached() {
    return [...this.#pages].sort(([a], [b]) => a - b).flatMap(([, page]) => page.items);
  }

  visible() {
    return this.#indexesInView().map((index) => this.#item(index)).filter(Boolean);
  }

  // Refetches the visible rows from this index on. The old rows stay until the new ones arrive.
  refresh(from = 0) {
    for (const [number, page] of this.#pages) if ((number + 1) * PAGE > from) page.fresh = false;
    this.render();
  }

  #setPage(items, number) {
    this.#pages.delete(number);
    this.#pages.set(number, { items, fresh: true });
    if (this.#pages.size > MAX_CACHED_PAGES) this.#pages.delete(this.#pages.keys().next().value);
  }

  reveal(index) {
    const { node, height } = this;
    this.#cursor = index;
    node.scrollTop = Math.min(index * height, Math.max(node.scrollTop, (index + 1) * height - node.clientHeight));
    this.render();
  }

  move(by) {
    this.go(this.#cursor + by);
  }

  async go(wanted) {
    if (!this.#count) return;
    const index = Math.max(0, Math.min(this.#count - 1, wanted));
    this.reveal(index);
    await this.ensureLoaded(index);
    if (index === this.#cursor && this.#item(index)) this.choose(this.#item(index), index);
  }

  async ensureLoaded(index) {
    if (!this.#item(index)) await this.#fetch(Math.floor(index / PAGE));
  }

  #indexesInView() {
    const { node, height } = this;
    const first = Math.max(0, Math.floor(node.scrollTop / height) - MARGIN);
    const end = Math.min(this.#count, Math.ceil((node.scrollTop + node.clientHeight) / height) + MARGIN);
    return Array.from({ length: end - first }, (_, offset) => first + offset);
  }

  render() {
    const { node } = this;
    const shown = [];
    for (const index of this.#indexesInView()) {
      const item = this.#item(index);
      const chosen = item && this.isChosen(item);
      if (item) shown.push([index, item, chosen]);
      if (chosen && this.#cursor < 0) this.#cursor = index;
      const number = Math.floor(index / PAGE);
      if (!this.#loading && !this.#pages.get(number)?.fresh) this.#fetch(number);
    }
    if (!stale(node, [shown, this.#count])) return;
    node.removeAttribute("aria-activedescendant");
    put(this.rows, shown.map((item) => this.#row(...item)));
  }

  #row(index, item, chosen) {
    const id = `${this.node.id}-${index}`;
    const place = { "aria-posinset": index + 1, "aria-setsize": this.#count };
    const row = el("div.row", { id, role: "option", "aria-selected": chosen }, place, this.draw(item));
    Object.assign(row.style, { top: `${index * this.height}px`, height: `${this.height}px` });
    if (chosen) {
      if (this.#item(this.#cursor)) this.#cursor = index;
      this.node.setAttribute("aria-activedescendant", id);
    }
    return row;
  }

  #item(index) {
    return this.#pages.get(Math.floor(index / PAGE))?.items[index % PAGE];
  }

  async #fetch(number) {
    const [generation, count] = [this.#generation, this.#count];
    this.#loading += 1;
    try {
      const items = await this.load(number * PAGE, PAGE);
      if (generation === this.#generation) {
        this.#setPage(items, number);
        this.#pages.get(number).fresh = count === this.#count || items.length === PAGE;
      }
    } catch (error) {
      return showError(error); // The next scroll or refresh retries.
    } finally {
      this.#loading -= 1;
    }
    this.render();
  }

  #key(event) {
    const page = Math.floor(this.node.clientHeight / this.height);
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
    if (!(event.key in moves)) return;
    event.preventDefault();
    this.move(moves[event.key]);
  }
}
