// Draws a result against each setting that varies. Only groups that differ in nothing else are joined.

const MOST_TICKS = 8;

/** Returns a setting's axis, its values in order, and the place of each on the axis. */
function axisOf(groups, key) {
  const levels = distinct(groups.map((group) => group.settings.get(key))).sort(compare);
  const numeric = levels.every((level) => level.trim() && Number.isFinite(Number(level)));
  const places = levels.map((level, n) => (numeric ? Number(level) : n));
  const wide = numeric && places[0] > 0 && places.at(-1) >= 10 * places[0];
  const ticks = (!numeric || levels.length <= MOST_TICKS) && { tickvals: places, ticktext: levels.map(literal) };
  const placeOf = (group) => places[levels.indexOf(group.settings.get(key))];
  return { xaxis: { type: wide ? "log" : "linear", tickangle: 0, ...ticks }, levels, places, placeOf };
}

function describeResults(experiment, key) {
  const metric = byId("result").value || experiment.main[0];
  const { xaxis, levels, places, placeOf } = axisOf(experiment.groups, key);
  const others = groupKeys(experiment).filter((other) => other !== key);
  const restOf = (group) => others.map((other) => `${other}=${group.settings.get(other)}`).join(" ");
  const groups = experiment.groups.toSorted((a, b) => placeOf(a) - placeOf(b));

  // One trace holds every line, with a gap between them, since a search may have a thousand.
  const inLines = [...Map.groupBy(groups, restOf).values()].flatMap((alike) => [...alike, null]);
  const spreads = inLines.map((group) => group?.spreads.get(metric));
  const means = {
    x: inLines.map((group) => group && placeOf(group)), y: spreads.map((each) => each?.mean ?? null),
    error_y: { array: spreads.map((each) => each?.std ?? 0), thickness: 1.5, width: 5 },
    meta: "means", mode: "lines", line: { color: "#7b8694", width: 1.5 },
  };
  const placed = groups.flatMap((group) => group.runs.map((run) => ({ ...run, place: placeOf(group) })));
  const scored = placed.filter((run) => run.status !== "failed" && Number.isFinite(run.metrics.get(metric)));
  const points = {
    x: scored.map((run) => run.place), y: scored.map((run) => run.metrics.get(metric)), meta: "runs", mode: "markers",
    marker: {
      size: 8,
      color: scored.map((run) => run.colour),
      symbol: scored.map((run) => (run.status === "finished" ? "circle" : "circle-open")),
    },
  };
  const failures = crosses(placed.filter((run) => run.failure).map((run) => run.place), TROUBLE);
  const columns = [
    { title: "seeds", cell: (group) => [element("div", {}, restOf(group)), seedsOf(group, (_, words) => words)] },
    { title: metric, cell: (group) => meanAndSpread(group, metric), kind: "number" },
  ];
  const readOut = (place) => ({
    title: `${key}=${levels[places.indexOf(place)]}`,
    columns,
    items: groups.filter((group) => placeOf(group) === place),
  });
  return { traces: [means, points, failures], layout: { xaxis }, stops: places, readOut };
}

function drawSweep() {
  const varied = experiments.filter((experiment) => groupKeys(experiment).length && experiment.main.length);
  byId("sweep-section").hidden = !varied.length;
  const firsts = distinct(varied.map((experiment) => experiment.main[0]));
  const names = metricNames(varied.flatMap((experiment) => experiment.runs));
  const others = firsts.length > 1 ? names : names.filter((name) => name !== firsts[0]);
  byId("result").append(new Option(firsts.join(" or "), ""), ...others.map((name) => new Option(name, name)));
  bind("result");
  const plotsOf = (experiment) =>
    groupKeys(experiment).map((key) => {
      const title = experiments.length > 1 ? `${key} in ${experiment.name}` : key;
      return addPlot(title, () => describeResults(experiment, key));
    });
  fill(byId("sweep"), varied.map(plotsOf));
  watch(["result"], redraw);
}
