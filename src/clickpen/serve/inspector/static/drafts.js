// What a person has typed and not yet sent. It is kept for the tab, so it survives a reload.

const drafts = new Map(); // It still works if the browser's storage is full or switched off.

// An id can be deleted and reused, so the start time is part of a run's identity.
export const runKey = (run) => `${run.started} ${run.id}`;

export function draft(...name) {
  const key = JSON.stringify(["clickpen draft", location.pathname, ...name]);
  return {
    get() {
      try {
        if (!drafts.has(key)) drafts.set(key, JSON.parse(sessionStorage.getItem(key)));
      } catch {}
      return drafts.get(key) ?? null;
    },
    set(value) {
      drafts.set(key, value);
      try {
        sessionStorage.removeItem(key);
        if (value !== null) sessionStorage.setItem(key, JSON.stringify(value));
      } catch {}
    },
  };
}
