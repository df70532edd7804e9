// The selected run and step. They are kept in the URL, so a link or a reload restores them.

const watchers = [];
let urlTimer;

export const place = {
  run: null,
  step: null, // null means the latest step

  go(run, step = null, { replace = run === this.run } = {}) {
    if (run === this.run && step === this.step) return;
    Object.assign(this, { run, step });
    const address = `#${new URLSearchParams(step === null ? { run } : { run, step })}`;
    clearTimeout(urlTimer);
    // Browsers limit how often the address may change, and key repeat exceeds that limit.
    if (replace) urlTimer = setTimeout(() => history.replaceState(null, "", address), 150);
    else history.pushState(null, "", address);
    for (const watcher of watchers) watcher();
  },

  watch(watcher) {
    watchers.push(watcher);
  },
};

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const step = Number(given.get("step"));
  clearTimeout(urlTimer);
  place.run = given.get("run");
  place.step = Number.isSafeInteger(step) && step > 0 ? step : null;
  for (const watcher of watchers) watcher();
}

addEventListener("hashchange", read);
read();
