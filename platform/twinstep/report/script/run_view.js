// Shows one run: its results, how it ended, and the text that it takes to find or repeat it.

function tile(title, value, remark) {
  const parts = [element("dt", {}, title), element("dd", {}, value), remark && element("dd", {}, quiet(remark))];
  return element("div", {}, parts);
}

function tilesOf(run) {
  const main = experimentOf(run).main.filter((name) => run.metrics.has(name));
  const latest = (name) => {
    // The log of a live run is ahead of its summary, so the value and its step both come from the log.
    const curve = run.curves.get(name);
    return tile(name, shownNumber(curve ? curve.y.at(-1) : run.metrics.get(name)), curve && `at step ${curve.x.at(-1)}`);
  };
  const best = run.best && tile(`best ${run.best.metric}`, number(run.best.value), `at step ${run.best.step}`);
  return element("dl", { className: "tiles" }, main.map(latest), best);
}

/** Shows what `eval --split` measured, which is of other data and often of an earlier step. */
function recordOf({ split, step, at_best: atBest, time, overrides, metrics }) {
  const title = `Evaluation of the split ${split} at step ${step}${atBest ? ", the best" : ""}`;
  const columns = [
    { title: "metric", cell: ([name]) => name },
    { title: "value", cell: ([, value]) => shownNumber(value), kind: "number" },
  ];
  const remark = quiet(`Recorded ${time}`, overrides.length > 0 && `, with ${overrides.join(" ")}`);
  const header = element("header", {}, element("h3", {}, title), remark);
  return element("div", { className: "recorded" }, header, framed(title, table(columns, Object.entries(metrics))));
}

function attemptsOf(run) {
  const columns = [
    { title: "started", cell: (each) => each.time },
    { title: "from step", cell: (each) => each.firstStep, kind: "number" },
    { title: "devices", cell: (each) => each.devices },
    { title: "commit", cell: (each) => each.revision },
    { title: "job", cell: (each) => each.job },
  ];
  const known = columns.filter(({ cell }) => run.attempts.some((each) => cell(each) !== null));
  const header = element("header", {}, element("h3", {}, "Attempts"));
  return run.attempts.length > 0 && element("div", {}, header, framed("Attempts", table(known, run.attempts)));
}

const settingLine = ([key, value]) => `${key}=${value}\n`;

function settingsPanel(title, lines) {
  return element("details", { className: "settings" }, element("summary", {}, title), copyable("Settings", lines));
}

/** Lists a run's settings. Those that differ from other runs' come first, and are marked. */
function settingsOf(run) {
  const { keys, shared } = experimentOf(run);
  const rest = [...Object.entries(shared), ...[...run.settings].filter(([key]) => !keys.includes(key))];
  const differing = [...run.settings].filter(([key]) => keys.includes(key));
  return [differing.map((pair) => element("mark", {}, settingLine(pair))), rest.map(settingLine).sort().join("")];
}

function describeRun(run) {
  const remark = (words) => words && element("p", {}, words);
  return [
    runs.length > 1 && element("p", {}, runLink({ id: "" }, "← All runs")),
    element(
      "header",
      {},
      element("h2", { tabIndex: -1 }, swatch(run), run.name),
      statusOf(run),
      quiet(`step ${progressOf(run)}`),
    ),
    remark(run.stoppedEarly),
    remark(run.notes),
    remark(run.codeChanged && "* The code has changed during or since this run."),
    tilesOf(run),
    run.problem && element("div", { className: "error" }, copyable("Error", run.problem)),
    run.failure === "diverged" && element("p", { className: "alert" }, divergenceOf(run)),
    run.recorded.map(recordOf),
    copyable("Folder", run.folder),
    run.commands.map((command, n) => copyable(n ? "Continued with" : "Command", command)),
    attemptsOf(run),
    settingsPanel("All settings", settingsOf(run)),
  ];
}

function sharedSettings(experiment) {
  const lines = Object.entries(experiment.shared).map(settingLine).sort().join("");
  return settingsPanel(`Settings that all runs of ${experiment.name} share`, lines);
}

function drawRunView() {
  let [previous, opener, scrolled] = [openRun(), null, 0];
  fill(byId("shared"), experiments.map(sharedSettings));
  watch(["run"], () => {
    const run = openRun();
    if (run && !previous) [opener, scrolled] = [document.activeElement, scrollY];
    fill(byId("run"), run && describeRun(run)).hidden = !run;
    byId("overview").hidden = byId("shared").hidden = Boolean(run);
    byId("missing").hidden = Boolean(run) || !address.get("run");
    document.title = [run?.name, report.title || "Twinstep report"].filter(Boolean).join(" · ");
    if (run !== previous) {
      (run ? byId("run").querySelector("h2") : opener)?.focus({ preventScroll: true });
      scrollTo(0, run ? 0 : scrolled);
    }
    previous = run;
  });
  watch(null, () => {
    for (const link of document.querySelectorAll("a[data-run]")) {
      link.href = linkWith({ run: link.dataset.run || null });
    }
  });
}
