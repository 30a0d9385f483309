// Keeps the view, the selection and the filters in the URL's fragment, for Back, reload and links.

let address = new URLSearchParams(location.hash.slice(1));
const watchers = [];
let editing = null;

/** Returns the link to the present view with some changes. Null removes a key. */
function linkWith(changes) {
  const changed = new URLSearchParams(address);
  for (const [key, value] of Object.entries(changes)) {
    if (value === null) changed.delete(key);
    else changed.set(key, value);
  }
  return `#${changed}`;
}

/** Changes from one `field`, such as the letters of a word, make one entry in the history. */
function go(changes, field = null) {
  history[field && field === editing ? "replaceState" : "pushState"](null, "", linkWith(changes));
  editing = field;
  followAddress();
}

/** Calls `react` now, and whenever one of the keys changes, or with null, any key. */
function watch(keys, react) {
  watchers.push({ keys, react });
  react();
}

function followAddress() {
  const before = address;
  address = new URLSearchParams(location.hash.slice(1));
  for (const { keys, react } of watchers) {
    if (!keys || keys.some((key) => before.get(key) !== address.get(key))) react();
  }
}

addEventListener("popstate", () => {
  editing = null;
  followAddress();
});

/** Ties the text field or menu with the id `key` to that key of the address. */
function bind(key, usual = "") {
  const field = byId(key);
  field.oninput = () => go({ [key]: field.value === usual ? null : field.value }, field);
  field.onblur = () => (editing = null);
  watch([key], () => {
    field.value = address.get(key) ?? usual;
    if (field.selectedIndex === -1) field.value = usual;
  });
}

const wordsOf = (key) => (address.get(key) ?? "").toLowerCase().split(/\s+/).filter(Boolean);
