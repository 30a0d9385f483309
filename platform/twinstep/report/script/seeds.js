// Shows the means over seeds. They come from the code of `runs --seeds`, and none is computed here.

/** A spread is words if a seed diverged, and undefined if no seed has finished. */
function meanAndSpread(group, name) {
  const spread = group.spreads.get(name);
  if (spread?.mean === undefined) return spread ? trouble(spread) : "";
  const deviation = spread.std !== null && ` ± ${number(spread.std, 2)}`;
  return [number(spread.mean), deviation, quiet(` (n=${spread.n})`), stepOf(group, name)];
}

/** Counts a group's seeds, and names each that failed, diverged or has not finished. */
function seedsOf(group, named = runLink) {
  const finished = group.runs.filter((run) => run.status === "finished").length;
  const remark = ({ run, words }) => element("div", { className: run.failure ? "trouble" : "" }, named(run, words));
  return [element("div", {}, `${finished} of ${group.runs.length} finished`), group.remarks.map(remark)];
}

const groupKeys = (experiment) => [...(experiment.groups[0]?.settings.keys() ?? [])];

function seedsTable(experiment) {
  const result = (name) => ({
    title: name,
    value: (group) => group.spreads.get(name)?.mean,
    cell: (group) => meanAndSpread(group, name),
    kind: "number",
  });
  const [whole] = sortedTable(
    [...groupKeys(experiment).map(settingColumn), { title: "seeds", cell: seedsOf }, ...experiment.results.map(result)],
    experiment.groups,
  );
  return [headingOf(experiment), framed(`Means over seeds of ${experiment.name}`, whole)];
}

function drawSeeds() {
  const repeated = experiments.filter(({ groups }) => groups.some((group) => group.runs.length > 1));
  fill(byId("seeds"), repeated.map(seedsTable));
  byId("seeds-section").hidden = !repeated.length;
}
