// Builds tables. A column has a `title`, a `cell` for an item, and a `value` if it can be sorted by.

/** Orders numbers, and settings that are written as numbers, before other text. */
function compare(a, b) {
  const [x, y] = [a, b].map((each) => (each === "" ? NaN : Number(each)));
  if (Number.isNaN(x) && Number.isNaN(y)) return String(a).localeCompare(String(b));
  return Number.isNaN(x) - Number.isNaN(y) || x - y;
}

function table(columns, items) {
  const heads = columns.map(({ title, kind = "" }) => element("th", { scope: "col", className: kind }, title));
  const rows = items.map((item) =>
    element("tr", {}, columns.map(({ cell, kind = "" }) => element("td", { className: kind }, cell(item)))),
  );
  return element("table", {}, element("thead", {}, element("tr", {}, heads)), element("tbody", {}, rows));
}

/** Gives a table a frame in which it scrolls, by keyboard too, so that the page need not. */
function framed(label, content) {
  return element("div", { className: "frame", tabIndex: 0, role: "region", ariaLabel: label }, content);
}

/** Returns a table that follows the address's `sort`, and each item's row. */
function sortedTable(columns, items) {
  const whole = table(columns, items);
  const [heads, body] = [whole.tHead.rows[0].cells, whole.tBodies[0]];
  const rowOf = new Map(items.map((item, n) => [item, body.rows[n]]));
  columns.forEach(({ title, value }, n) => {
    const onclick = () => go({ sort: title, desc: heads[n].ariaSort === "ascending" ? 1 : null });
    if (value) fill(heads[n], element("button", { onclick }, title));
  });
  watch(["sort", "desc"], () => {
    const column = columns.find(({ title, value }) => value && title === address.get("sort"));
    const [sign, direction] = address.has("desc") ? [-1, "descending"] : [1, "ascending"];
    columns.forEach((each, n) => (heads[n].ariaSort = each === column ? direction : null));
    const value = (item) => column?.value(item) ?? null;
    const order = (a, b) => (value(a) === null) - (value(b) === null) || sign * compare(value(a), value(b));
    body.append(...items.toSorted(order).map((item) => rowOf.get(item)));
  });
  return [whole, rowOf];
}

function settingColumn(key) {
  const value = (item) => item.settings.get(key);
  return { title: key, value, cell: value, kind: "setting" };
}

/** Names an experiment above its table, if the report has others. */
const headingOf = (experiment) => experiments.length > 1 && element("h3", {}, experiment.name);
