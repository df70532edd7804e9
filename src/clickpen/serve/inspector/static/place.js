// Which run and step are shown. They are in the address, so a link or a reload comes back to them.

const watchers = [];
let writing;

export const place = {
  run: null,
  step: null, // null follows the latest

  go(run, step = null, { replace = run === this.run } = {}) {
    if (run === this.run && step === this.step) return;
    Object.assign(this, { run, step });
    const address = `#${new URLSearchParams(step === null ? { run } : { run, step })}`;
    clearTimeout(writing);
    // Browsers limit how often the address may change, and a held key goes past that.
    if (replace) writing = setTimeout(() => history.replaceState(null, "", address), 150);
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
  clearTimeout(writing);
  place.run = given.get("run");
  place.step = Number.isSafeInteger(step) && step > 0 ? step : null;
  for (const watcher of watchers) watcher();
}

addEventListener("hashchange", read);
read();
