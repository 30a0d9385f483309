// Draws the report from its embedded data. Whatever a user wrote enters the page only as text.

const COLOURS = [
  "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9",
  "#6a3d9a", "#7f7f7f", "#8c564b", "#a6a600", "#000000", "#e7298a",
];
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const runs = report.runs.map((run, n) => ({
  ...run,
  colour: COLOURS[n % COLOURS.length],
  shown: n < COLOURS.length,
}));
const shownRuns = () => runs.filter((run) => run.shown);
const distinct = (items) => [...new Set(items)];
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function text(value) {
  if (value === null || value === undefined) return "";
  if (typeof value === "number") return String(Number.isInteger(value) ? value : +value.toPrecision(5));
  return typeof value === "string" ? value : JSON.stringify(value);
}

// Plotly reads a few HTML tags in its labels.
const literal = (words) => words.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// The table of runs

const COLUMNS = [
  ["status", (run) => run.status],
  ["step", (run) => run.step, (run) => (run.steps ? `${run.step}/${run.steps}` : text(run.step))],
  ...report.keys.map((key, n) => [key, (run) => run.settings[n]]),
  ...report.headline.map((name) => [name, (run) => run.metrics[name]]),
  ...(runs.some((run) => run.notes) ? [["notes", (run) => run.notes]] : []),
];

function compare(a, b) {
  return typeof a === "number" && typeof b === "number" ? a - b : text(a).localeCompare(text(b));
}

function drawTable() {
  const body = element("tbody");
  const choose = (some, shown) => {
    for (const run of some) run.shown = run.box.checked = shown;
    all.checked = runs.every((run) => run.shown);
    redraw();
  };
  const all = element("input", { type: "checkbox", checked: runs.every((run) => run.shown) });
  all.onchange = () => choose(runs, all.checked);
  for (const run of runs) {
    run.box = element("input", { type: "checkbox", checked: run.shown });
    run.box.onchange = () => choose([run], run.box.checked);
    const swatch = element("span", { className: "swatch", style: `background: ${run.colour}` });
    const name = element("td", { title: run.folder }, element("label", {}, run.box, swatch, run.name));
    const cells = COLUMNS.map(([, value, show = (r) => text(value(r))]) => element("td", {}, show(run)));
    if (run.problem) Object.assign(cells[0], { className: "trouble", title: run.problem });
    body.append((run.row = element("tr", {}, name, ...cells)));
  }
  const heads = COLUMNS.map(([title, value]) => {
    const head = element("th", {}, title);
    head.onclick = () => {
      const sign = head.ariaSort === "ascending" ? -1 : 1;
      for (const other of heads) other.ariaSort = null;
      head.ariaSort = sign > 0 ? "ascending" : "descending";
      const absent = (run) => Number((value(run) ?? null) === null);
      const order = (a, b) => absent(a) - absent(b) || sign * compare(value(a), value(b));
      body.append(...[...runs].sort(order).map((run) => run.row));
    };
    return head;
  });
  const first = element("th", {}, element("label", {}, all, " run"));
  byId("runs").append(element("thead", {}, element("tr", {}, first, ...heads)), body);
}

function drawRemarks() {
  const remark = (words, className = "quiet") => byId("remarks").append(element("p", { className }, words));
  for (const problem of report.damaged) remark(problem, "trouble");
  if (runs.some((run) => run.status.endsWith("*"))) remark("* The code has changed during or since this run.");
  if (report.picturesLeftOut) remark(`${report.picturesLeftOut} more pictures are only in the runs' media folders.`);
  const thinned = runs.some((run) => Object.values(run.curves).some((each) => each.logged > each.x.length));
  byId("legend").append(
    "Drag to zoom, and double-click to go back. A dotted line marks where a run was restarted.",
    thinned ? " Long curves keep the lowest and the highest value of each stretch." : "",
  );
  for (const pair of report.shared) {
    byId("shared").append(element("tr", {}, ...pair.map((each) => element("td", {}, each))));
  }
}

// Plots, each drawn when it comes into view

const plots = new Map();
const watcher = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) plots.get(entry.target).visible = entry.isIntersecting;
    refresh();
  },
  { rootMargin: "300px" },
);

function addPlot(parent, title, describe) {
  const canvas = element("div", { className: "plot" });
  const figure = element("figure", {}, element("figcaption", {}, title), canvas);
  parent.append(figure);
  plots.set(canvas, { describe, stale: true, visible: false });
  watcher.observe(canvas);
  return figure;
}

function refresh() {
  for (const [canvas, plot] of plots) {
    if (!plot.visible || !plot.stale) continue;
    plot.stale = false;
    const { traces, xaxis, ...rest } = plot.describe();
    const axis = { gridcolor: "#e8ebef", zeroline: false, automargin: true, exponentformat: "e" };
    const layout = {
      margin: { l: 46, r: 8, t: 18, b: 28 },
      font: { family: "system-ui, sans-serif", size: 11 },
      showlegend: false,
      hoverlabel: { namelength: -1 },
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, type: byId("logarithmic").checked ? "log" : "linear" },
      ...rest,
    };
    Plotly.react(canvas, traces, layout, { responsive: true, displayModeBar: false });
  }
}

function redraw() {
  for (const plot of plots.values()) plot.stale = true;
  for (const run of runs) for (const figure of run.figures) figure.hidden = !run.shown;
  refresh();
}

// Curves

function smoothed(values, keep) {
  let sum = 0;
  let weight = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = keep * sum + value;
    weight = keep * weight + 1;
    return sum / weight;
  });
}

function marks() {
  const upright = { xref: "x", yref: "paper", y0: 0, y1: 1 };
  const phases = runs[byId("phases").value]?.phases ?? [];
  const whole = phases.at(-1)?.[2];
  const shades = phases.map(([name, start, end], n) => ({
    ...upright, type: "rect", layer: "below", x0: start, x1: end, line: { width: 0 }, name: "phase",
    fillcolor: n % 2 ? "rgba(0, 0, 0, 0)" : "rgba(70, 100, 150, 0.09)",
  }));
  // A short phase's name needs more room than the phase has: it leans outwards, or steps down.
  const annotations = phases.map(([name, start, end], n) => {
    const short = end - start < 0.15 * whole;
    const leans = short && n === 0;
    return {
      text: literal(name), font: { size: 10, color: "#5f6b7a" }, showarrow: false, borderpad: 2,
      xref: "x", x: leans ? end : start, xanchor: leans ? "right" : "left",
      yref: "paper", y: 1, yanchor: short && n > 0 ? "top" : "bottom",
    };
  });
  const restarts = shownRuns().flatMap((run) =>
    distinct(run.restarts).map((step) => ({
      ...upright, type: "line", x0: step, x1: step, name: "restart",
      line: { color: run.colour, width: 1.5, dash: "dot" },
    })),
  );
  return { shapes: [...shades, ...restarts], annotations };
}

function curve(name) {
  const traces = shownRuns()
    .filter((run) => own(run.curves, name))
    .map((run) => {
      const { x, y } = run.curves[name];
      const sparse = x.length < 25;
      return {
        x, y: sparse ? y : smoothed(y, Number(byId("smoothing").value)), name: literal(run.name),
        mode: sparse ? "lines+markers" : "lines", line: { color: run.colour, width: 1.5 },
      };
    });
  const xaxis = { exponentformat: "SI", rangemode: "tozero", uirevision: name };
  return { traces, xaxis, ...marks(), hovermode: traces.length > 6 ? "closest" : "x unified" };
}

function drawCurves() {
  const names = distinct(runs.flatMap((run) => Object.keys(run.curves)));
  const rank = (name) => [/^train\//, /^eval\//, /^(?!time\/)/, /^/].findIndex((kind) => kind.test(name));
  const counters = /\/(examples|epoch|skipped|damaged)$/;
  const order = (a, b) => counters.test(a) - counters.test(b) || rank(a) - rank(b);
  const leading = [...report.headline, "train/lr"].filter((name) => names.includes(name));
  const figures = distinct([...leading, ...names.sort(order)]).map((name) => [
    name,
    addPlot(byId("curves"), name, () => curve(name)),
  ]);
  byId("filter").oninput = () => {
    const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const [name, figure] of figures) {
      figure.hidden = words.length > 0 && !words.some((word) => name.toLowerCase().includes(word));
    }
  };
  byId("phases").append(...runs.map((run, n) => new Option(run.name, n)), new Option("no run", -1));
  for (const id of ["smoothing", "logarithmic", "phases"]) byId(id).oninput = redraw;
}

// Results against each setting that varies

function resultsBy(column) {
  const metric = byId("result").value;
  const scored = runs.filter((run) => typeof own(run.metrics, metric) === "number");
  const values = distinct(runs.map((run) => run.settings[column]));
  const numeric = values.every((each) => typeof each === "number") && report.keys[column] !== "seed";
  const x = (run) => (numeric ? run.settings[column] : literal(text(run.settings[column]) || "null"));
  const finished = (run) => run.status.startsWith("finished");
  const levels = distinct([...scored].sort((a, b) => compare(a.settings[column], b.settings[column])).map(x));
  const mean = (level) => {
    const some = scored.filter((run) => finished(run) && x(run) === level);
    return some.length ? some.reduce((sum, run) => sum + run.metrics[metric], 0) / some.length : null;
  };
  const means = {
    x: levels, y: levels.map(mean), mode: "lines", connectgaps: true, hoverinfo: "skip",
    line: { color: "#9aa4b1", width: 1.5 },
  };
  const points = {
    x: scored.map(x), y: scored.map((run) => run.metrics[metric]), mode: "markers",
    text: scored.map((run) => literal(run.name)), hoverinfo: "text+y",
    marker: {
      size: 9,
      color: scored.map((run) => (run.shown ? run.colour : "#c5cbd3")),
      symbol: scored.map((run) => (finished(run) ? "circle" : "circle-open")),
    },
  };
  const wide = numeric && Math.min(...values) > 0 && Math.max(...values) >= 10 * Math.min(...values);
  const xaxis = numeric
    ? { type: wide ? "log" : "linear", ...(values.length <= 8 && { tickvals: values, ticktext: values.map(text) }) }
    : { type: "category", categoryarray: levels };
  return { traces: [means, points], xaxis };
}

function drawSweep() {
  const names = distinct([...report.headline, ...runs.flatMap((run) => Object.keys(run.metrics))]);
  byId("sweep-section").hidden = !report.keys.length || !names.length;
  byId("result").append(...names.map((name) => new Option(name, name)));
  byId("result").value = names.find((name) => name.startsWith("eval/")) ?? names[0];
  byId("result").oninput = redraw;
  report.keys.forEach((key, column) => addPlot(byId("sweep"), key, () => resultsBy(column)));
}

// Pictures

function gallery(run, name, pictures) {
  const image = element("img", { alt: name });
  const step = element("span");
  const last = pictures.length - 1;
  const slider = element("input", { type: "range", min: 0, max: last, value: last, hidden: !last });
  slider.oninput = () => {
    const [at, url] = pictures[slider.value];
    [image.src, step.textContent] = [url, ` step ${at} `];
  };
  slider.oninput();
  const caption = element("figcaption", {}, name, element("span", { className: "quiet" }, ` · ${run.name}`));
  const figure = element("figure", { hidden: !run.shown }, caption, image, element("label", {}, slider, step));
  image.onclick = () => figure.classList.toggle("enlarged");
  return figure;
}

function drawPictures() {
  const names = distinct(runs.flatMap((run) => Object.keys(run.pictures)));
  byId("picture-section").hidden = !names.length;
  for (const run of runs) run.figures = [];
  for (const name of names) {
    for (const run of runs.filter((each) => own(each.pictures, name))) {
      run.figures.push(gallery(run, name, run.pictures[name]));
      byId("pictures").append(run.figures.at(-1));
    }
  }
}

async function loadLibrary() {
  const bytes = Uint8Array.from(atob(byId("library").textContent), (each) => each.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  document.head.append(element("script", { textContent: await new Response(unpacked).text() }));
}

document.title = byId("title").textContent = report.title || "Twinstep report";
drawTable();
drawRemarks();
drawPictures();
await loadLibrary();
drawCurves();
drawSweep();
