// Draws each metric against the step, or lists it in a table if no run has two values of it.

const FEW_POINTS = 25;

const smoothingLevel = () => Math.max(0, report.smoothing.indexOf(Number(address.get("smoothing"))));

/** Returns the moving average of every logged value. A thinned curve brings it along. */
function smoothed(curve, level) {
  if (curve.smoothed) return curve.smoothed[level - 1];
  const keep = report.smoothing[level];
  let [sum, weight] = [0, 0];
  return curve.y.map((value) => {
    if (value === null) return null;
    [sum, weight] = [keep * sum + value, keep * weight + 1];
    return sum / weight;
  });
}

function phaseMarks(shown) {
  const id = address.get("phases");
  const chosen = openRun() ?? (id === "none" ? null : (runWith.get(id) ?? shown[0]));
  const phases = chosen?.phases.length > 1 ? chosen.phases : [];
  const whole = phases.at(-1)?.[2];
  const upright = { xref: "x", yref: "paper", y0: 0, y1: 1 };
  const shades = phases.map(([, start, end], n) => ({
    ...upright, type: "rect", layer: "below", x0: start, x1: end, line: { width: 0 }, name: "phase",
    fillcolor: n % 2 ? "rgba(0, 0, 0, 0)" : "rgba(70, 100, 150, 0.08)",
  }));
  // A short phase's name needs more room than the phase has: it leans outwards, or steps down.
  const annotations = phases.map(([name, start, end], n) => {
    const short = end - start < 0.15 * whole;
    const leans = short && (n === 0 || n === phases.length - 1);
    return {
      text: literal(name), font: { size: 10, color: "#5f6b7a" }, showarrow: false, borderpad: 2,
      xref: "x", x: leans ? end : start, xanchor: leans ? "right" : "left",
      yref: "paper", y: 1, yanchor: short && n > 0 ? "top" : "bottom",
    };
  });
  const restarts = shown.flatMap((run) =>
    distinct(run.restarts).map((step) => ({
      ...upright, type: "line", x0: step, x1: step, name: "restart",
      line: { color: run.colour, width: 1.5, dash: "dot" },
    })),
  );
  return { shapes: [...shades, ...restarts], annotations };
}

/** Draws lines of one colour and dash together, since Plotly is slow with hundreds of traces. */
function tracesOf(lines) {
  const [{ run, smooth }] = lines;
  const joined = (part) => lines.flatMap((line, n) => (n ? [null, ...line[part]] : line[part]));
  const trace = (meta, part, width) => ({
    x: joined("x"), y: joined(part), meta, mode: "lines", line: { color: run.colour, dash: run.dash, width },
  });
  const logged = { ...trace("logged", "y", smooth ? 1 : 1.6), opacity: smooth ? 0.35 : 1, marker: { size: 4 } };
  if (lines.some(({ x }) => x.length < FEW_POINTS)) logged.mode = "lines+markers";
  return smooth ? [logged, trace("smoothed", "smooth", 2)] : [logged];
}

function curveReadOut(lines, step) {
  const items = lines.map((line) => ({ ...line, at: nearest(line.x, step) }));
  const column = (title, cell) => ({ title, cell, kind: "number" });
  const columns = [
    { title: "run", cell: ({ run }) => element("div", { className: "named" }, swatch(run), run.name) },
    items.some(({ x, at }) => x[at] !== step) && column("step", ({ x, at }) => x[at]),
    column("logged", ({ y, at }) => shownNumber(y[at], 6)),
    lines[0].smooth && column("smoothed", ({ smooth, at }) => quiet(number(smooth[at] ?? undefined, 4))),
  ];
  return { title: `Step ${step}`, columns: columns.filter(Boolean), items };
}

function describeCurve(name) {
  const [shown, level] = [shownRuns(), smoothingLevel()];
  const lines = shown
    .filter((run) => run.curves.has(name))
    .map((run) => {
      const curve = run.curves.get(name);
      return { ...curve, run, smooth: level > 0 && smoothed(curve, level) };
    });
  const breaks = lines.flatMap(({ run, x, y }) => {
    const steps = x.filter((_, n) => y[n] === null && y[n - 1] !== null);
    return distinct(run.failure && y.at(-1) !== null ? [...steps, run.step] : steps).map((step) => [step, run.colour]);
  });
  const traces = [...Map.groupBy(lines, ({ run }) => run.colour + run.dash).values()].flatMap(tracesOf);
  const thinned = lines.find((line) => line.logged);
  return {
    traces: [...traces, crosses(breaks.map(([step]) => step), breaks.map(([, colour]) => colour))],
    remark: thinned && `Thinned to ${outOf(thinned.x.length, thinned.logged, "value")}.`,
    layout: { xaxis: { type: "linear", exponentformat: "SI", rangemode: "tozero" }, ...phaseMarks(shown) },
    stops: distinct(lines.flatMap(({ x }) => x)).sort((a, b) => a - b),
    readOut: (step) => curveReadOut(lines, step),
  };
}

/** Lists the metrics of some runs: the main ones, then training's, evaluation's, timings and counters. */
function metricNames(some) {
  const names = distinct(some.flatMap((run) => [...run.curves.keys(), ...run.metrics.keys()]));
  const rank = (name) => [/^train\/loss$/, /^train\//, /^eval\//, /^(?!time\/)/, /^/].findIndex((kind) => kind.test(name));
  const counters = /\/(examples|epoch|skipped|damaged)$/;
  const order = (a, b) => counters.test(a) - counters.test(b) || rank(a) - rank(b);
  const main = distinct(some.map(experimentOf)).flatMap((experiment) => experiment.main);
  return distinct([...main.filter((name) => names.includes(name)), ...names.sort(order)]);
}

function legendEntry(run) {
  return element("div", { className: "named" }, swatch(run), run.name, run.failure && statusOf(run));
}

function singleValuesTable(names, shown) {
  const column = (run) => ({
    title: shown.length > 1 ? legendEntry(run) : "value",
    cell: (name) => [shownNumber(run.curves.has(name) ? run.curves.get(name).y[0] : run.metrics.get(name)), stepOf(run, name)],
  });
  return framed("Metrics with one value", table([{ title: "metric", cell: String }, ...shown.map(column)], names));
}

function drawLegend() {
  const [shown, found] = [shownRuns(), foundRuns()];
  fill(byId("legend"), shown.map((run) => element("li", {}, legendEntry(run))));
  fill(byId("shown"), `${outOf(shown.length, runs.length, "run")} shown.`);
  byId("shown").classList.toggle("warning", shown.length < runs.length);
  byId("show-all").textContent = shown.length < runs.length ? "Show all" : "Hide all";
  byId("show-all").onclick = () => (shown.length < runs.length ? go({ show: "all", find: null }) : select(found, false));
  byId("selection").hidden = byId("phases").parentElement.hidden = Boolean(openRun());
  byId("thinned").hidden = !shown.some((run) => [...run.curves.values()].some((curve) => curve.smoothed));
}

function drawControls() {
  const [slider, logarithmic] = [byId("smoothing"), byId("log")];
  slider.max = report.smoothing.length - 1;
  slider.oninput = () => go({ smoothing: report.smoothing[slider.value] || null }, slider);
  logarithmic.onchange = () => go({ log: logarithmic.checked ? 1 : null });
  watch(["smoothing", "log"], () => {
    [slider.value, logarithmic.checked] = [smoothingLevel(), address.has("log")];
    slider.ariaValueText = byId("weight").value = report.smoothing[slider.value] || "off";
    byId("smoothed").hidden = !smoothingLevel();
  });
  const options = runs.map((run) => new Option(run.name, run.id));
  byId("phases").append(new Option("the first run shown", ""), new Option("no run", "none"), ...options);
  bind("phases");
  bind("metrics");
}

function drawCurves() {
  drawControls();
  const figures = new Map(metricNames(runs).map((name) => [name, addPlot(name, () => describeCurve(name))]));
  watch(SELECTION, drawLegend);
  watch([...SELECTION, "metrics"], () => {
    const [shown, words] = [shownRuns(), wordsOf("metrics")];
    const wanted = (name) => !words.length || words.some((word) => name.toLowerCase().includes(word));
    const varies = (name) => shown.some((run) => run.curves.get(name)?.y.some((y, _, all) => y !== all[0]));
    const names = metricNames(shown).filter(wanted);
    const single = names.filter((name) => !varies(name));
    fill(byId("curves"), names.filter(varies).map((name) => figures.get(name)));
    fill(byId("single"), singleValuesTable(single, shown));
    byId("single-section").hidden = !single.length;
    byId("no-metrics").hidden = names.length > 0 || !shown.length;
  });
  watch([...SELECTION, "smoothing", "log", "phases"], redraw);
}
