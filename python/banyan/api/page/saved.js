// What the user has typed outlives a reload. It stays in this tab, as the key does, and goes when the tab closes.

const KEY = "banyan-page";
const readers = new Map();

function load() {
  try {
    return JSON.parse(sessionStorage.getItem(KEY)) ?? {};
  } catch {
    return {};
  }
}

/** Returns whether the browser had room for it. */
export function save() {
  const state = Object.fromEntries([...readers].map(([name, read]) => [name, read()]));
  try {
    sessionStorage.setItem(KEY, JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}

/** Has what `read` gives saved from now on, and returns what it gave before the page was loaded. */
export function remember(name, read) {
  readers.set(name, read);
  return load()[name];
}

export function rememberField(field) {
  field.value = remember(field.id, () => field.value) ?? field.value;
}

export function startSaving() {
  // A phone discards a tab in the background without unloading it.
  document.addEventListener("visibilitychange", save);
  window.addEventListener("beforeunload", (event) => {
    if (!save()) event.preventDefault(); // the browser then asks before it leaves
  });
}
