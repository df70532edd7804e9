// The selected run and step, and the list's filters. They are kept in the address, so a link or a reload restores them.
// The address always names the step on show. Only this tab's history knows that the tab follows the latest step.

const FILTERS = ["search", "status", "state"];
const THROTTLE = 350; // ms. Browsers limit how often the address may change, and key repeat exceeds that limit.

const watchers = [];
let latest = null; // the step on show, while `place.step` is null
let timer = null;
let unsaved = false;

export const place = {
  run: null,
  step: null, // null means the latest step
  filters: {},

  go(run, step = null, { replace = run === this.run } = {}) {
    if (run === this.run && step === this.step) return;
    if (!replace && unsaved) save("replaceState");
    if (run !== this.run) latest = null;
    Object.assign(this, { run, step });
    if (replace) saveSoon();
    else save("pushState");
    for (const watcher of watchers) watcher();
  },

  filter(filters) {
    this.filters = filters;
    saveSoon();
  },

  setLatest(run, step) {
    if (run !== this.run || step === latest) return;
    latest = step;
    if (this.step === null) saveSoon();
  },

  watch(watcher) {
    watchers.push(watcher);
  },
};

function save(method) {
  const fields = Object.entries({ run: place.run, step: place.step ?? latest, ...place.filters });
  history[method]({ live: place.step === null }, "", `#${new URLSearchParams(fields.filter(([, value]) => value))}`);
  unsaved = false;
}

function saveSoon() {
  unsaved = true;
  if (timer !== null) return;
  save("replaceState");
  timer = setTimeout(() => {
    timer = null;
    if (unsaved) saveSoon();
  }, THROTTLE);
}

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const step = Number(given.get("step"));
  [latest, unsaved] = [null, false];
  place.run = given.get("run");
  place.step = Number.isSafeInteger(step) && step > 0 && !history.state?.live ? step : null;
  place.filters = Object.fromEntries(FILTERS.map((name) => [name, given.get(name) ?? ""]));
  for (const watcher of watchers) watcher();
}

addEventListener("popstate", read);
addEventListener("beforeunload", () => unsaved && save("replaceState"));
read();
