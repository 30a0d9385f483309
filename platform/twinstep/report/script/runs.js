// Reads the embedded runs, and says which of them the address asks for.

const COLOURS = [
  "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9",
  "#6a3d9a", "#7f7f7f", "#8c564b", "#a6a600", "#000000", "#e7298a",
];
const DASHES = ["solid", "dash", "dot"];
const SHOWN_AT_FIRST = COLOURS.length;
const SELECTION = ["run", "show", "find"];

// Users name the keys, and a plain object would already have a `constructor`.
const mapOf = (object) => new Map(Object.entries(object));

const report = JSON.parse(byId("data").textContent);
const runs = report.runs.map((run, n) => ({
  ...run,
  settings: mapOf(run.settings),
  metrics: mapOf(run.metrics),
  at: mapOf(run.at),
  curves: mapOf(run.curves),
  pictures: mapOf(run.pictures),
  colour: COLOURS[n % COLOURS.length],
  dash: DASHES[Math.floor(n / COLOURS.length) % DASHES.length],
}));
const runWith = new Map(runs.map((run) => [run.id, run]));
const experiments = report.experiments.map((experiment) => ({
  ...experiment,
  runs: runs.filter((run) => run.experiment === experiment.name),
  groups: experiment.groups.map((group) => ({
    runs: group.runs.map((id) => runWith.get(id)),
    remarks: group.remarks.map(([id, words]) => ({ run: runWith.get(id), words })),
    settings: mapOf(group.settings),
    at: mapOf(group.at),
    spreads: mapOf(group.spreads),
  })),
}));
const experimentOf = (run) => experiments.find(({ name }) => name === run.experiment);

/** Returns the run whose own view is open, if one is. */
const openRun = () => (runs.length === 1 ? runs[0] : runWith.get(address.get("run")));

function foundRuns() {
  const words = wordsOf("find");
  return runs.filter((run) => {
    const settings = experimentOf(run).keys.map((key) => `${key}=${run.settings.get(key)}`);
    const about = [run.name, run.status, run.notes, ...settings].join(" ").toLowerCase();
    return words.every((word) => about.includes(word));
  });
}

function selectedRuns() {
  const ids = address.get("show");
  if (ids === null) return foundRuns().slice(0, SHOWN_AT_FIRST);
  return ids === "all" ? runs : ids.split("-").flatMap((id) => runWith.get(id) ?? []);
}

function select(some, wanted) {
  const selected = new Set(selectedRuns());
  for (const run of some) selected[wanted ? "add" : "delete"](run);
  go({ show: selected.size === runs.length ? "all" : [...selected].map((run) => run.id).join("-") });
}

function shownRuns() {
  if (openRun()) return [openRun()];
  const selected = new Set(selectedRuns());
  return foundRuns().filter((run) => selected.has(run));
}

function swatch(run) {
  return element("span", { className: `swatch ${run.dash}`, style: `color: ${run.colour}` });
}

function runLink(run, words = run.name) {
  const link = element("a", { href: linkWith({ run: run.id }) }, words);
  link.dataset.run = run.id;
  return link;
}

function statusOf(run) {
  const kind = run.failure ? "bad" : run.status === "finished" ? "good" : "";
  const words = run.failure ?? (run.stoppedEarly ? "finished early" : run.status);
  return element("span", { className: `status ${kind}` }, words, run.codeChanged && "*");
}

/** Says of which step a run's or a group's result is, unless it is a last value. */
const stepOf = (item, name) => item.at.has(name) && quiet(` at ${item.at.get(name)}`);

const progressOf = (run) => (run.steps ? `${run.step}/${run.steps}` : String(run.step));

function divergenceOf(run) {
  const names = [...run.metrics.keys()].filter((name) => run.metrics.get(name) === null);
  return names.length ? `Not finite at the end: ${names.join(", ")}` : "It left no message.";
}
