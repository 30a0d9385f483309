// Lists the runs, with a table for each experiment, and what went wrong.

const MOST_FAILURES_OPEN = 5;

function runsTable(experiment) {
  const all = element("input", { type: "checkbox", ariaLabel: `Show every run of ${experiment.name}` });
  const boxes = new Map();
  const chooser = (run) => {
    const box = element("input", { type: "checkbox", ariaLabel: `Show ${run.name}` });
    box.onchange = () => select([run], box.checked);
    boxes.set(run, box);
    return element("div", { className: "named" }, element("label", {}, box, swatch(run)), runLink(run));
  };
  const result = (name) => {
    const value = (run) => run.metrics.get(name);
    const shown = (run) => [shownNumber(value(run)), stepOf(run, name)];
    const cell = (run) => (run.status === "finished" && !run.failure ? shown(run) : quiet(shown(run)));
    // What a run had logged before it failed must not come first in a ranking.
    return { title: name, value: (run) => (run.failure ? null : value(run)), cell, kind: "number" };
  };
  const notes = { title: "notes", value: (run) => run.notes, cell: (run) => run.notes, kind: "setting" };
  const [whole, rowOf] = sortedTable(
    [
      { title: element("label", {}, all, " run"), cell: chooser },
      { title: "status", value: (run) => run.failure ?? run.status, cell: statusOf },
      ...experiment.results.map(result),
      { title: "step", value: (run) => run.step, cell: progressOf, kind: "number" },
      ...experiment.keys.map(settingColumn),
      ...(experiment.runs.some((run) => run.notes) ? [notes] : []),
    ],
    experiment.runs,
  );
  watch(["show", "find"], () => {
    const [found, selected] = [new Set(foundRuns()), new Set(selectedRuns())];
    for (const [run, box] of boxes) [rowOf.get(run).hidden, box.checked] = [!found.has(run), selected.has(run)];
    const listed = experiment.runs.filter((run) => found.has(run));
    const some = listed.some((run) => selected.has(run));
    all.checked = some && listed.every((run) => selected.has(run));
    all.indeterminate = some && !all.checked;
    all.onchange = () => select(listed, all.checked);
  });
  return [headingOf(experiment), framed(`Runs of ${experiment.name}`, whole)];
}

function drawFailures() {
  const failed = runs.filter((run) => run.failure);
  const item = (run) => element("li", {}, runLink(run), `: ${run.problem?.split("\n")[0] ?? divergenceOf(run)}`);
  const details = element(
    "details",
    { open: failed.length <= MOST_FAILURES_OPEN },
    element("summary", {}, `${outOf(failed.length, runs.length, "run")} went wrong`),
    element("ul", {}, failed.map(item)),
  );
  fill(byId("failures"), details).hidden = !failed.length;
}

function drawOverview() {
  bind("find");
  fill(byId("runs"), experiments.map(runsTable));
  drawFailures();
  fill(byId("warnings"), report.warnings.map((words) => element("p", {}, words))).hidden = !report.warnings.length;
  byId("changed").hidden = !runs.some((run) => run.codeChanged);
  byId("unfinished").hidden = runs.every((run) => run.status === "finished" && !run.failure);
  watch(["find"], () => {
    const found = foundRuns().length;
    fill(byId("found"), found < runs.length ? outOf(found, runs.length, "run") : counted(found, "run"));
  });
}
