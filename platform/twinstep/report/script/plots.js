// Draws plots with Plotly, each when it comes into view.

const MARGIN = { l: 58, r: 12, t: 20, b: 26, autoexpand: false };
const TROUBLE = "#b3261e";
const plots = new Map();

// Plotly reads a few HTML tags in its labels.
const literal = (words) => words.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const nearView = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) plots.get(entry.target).visible = entry.isIntersecting;
    refresh();
  },
  { rootMargin: "300px" },
);
const resized = new ResizeObserver((entries) => redraw(entries.map((entry) => entry.target)));

/** `describe` returns the `traces`, the `layout`, any `remark`, and the `stops` and `readOut` of `addReadOut`. */
function addPlot(title, describe) {
  const canvas = element("div", { className: "plot", tabIndex: 0, role: "application", ariaLabel: title });
  canvas.setAttribute("aria-describedby", "keys");
  const remark = element("p", { className: "quiet" });
  const plot = { canvas, remark, describe, stale: true, visible: false, stops: [] };
  const stage = element("div", { className: "stage" }, canvas, addReadOut(plot));
  plots.set(canvas, plot);
  nearView.observe(canvas);
  resized.observe(canvas);
  return element("figure", {}, element("figcaption", {}, title), stage, remark);
}

function draw(plot) {
  const { traces, layout, remark, stops, readOut } = plot.describe();
  Object.assign(plot, { stops, readOut, stale: false });
  const axis = { gridcolor: "#e8ebef", zeroline: false, exponentformat: "e" };
  const logarithmic = address.has("log");
  const lost = logarithmic && traces.some((trace) => !trace.yaxis && trace.y.some((y) => y !== null && y <= 0));
  fill(plot.remark, remark, lost && " A log scale cannot show the values of 0 or less.");
  const whole = {
    ...layout,
    width: plot.canvas.clientWidth,
    height: plot.canvas.clientHeight,
    margin: MARGIN,
    font: { family: "system-ui, sans-serif", size: 11, color: "#4a5563" },
    showlegend: false,
    hovermode: false,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger must still scroll.
    uirevision: `${logarithmic} ${address.get("run")} ${address.get("result")}`,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, type: logarithmic ? "log" : "linear" },
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
  };
  Plotly.react(plot.canvas, traces, whole, { displayModeBar: false, showTips: false });
}

/** Returns a trace of crosses along the top edge, for what has no value to be drawn at. */
function crosses(x, color) {
  const marker = { symbol: "x", size: 9, color };
  return { x, y: x.map(() => 0.97), yaxis: "y2", mode: "markers", marker, cliponaxis: false, meta: "failures" };
}

function refresh() {
  for (const plot of plots.values()) if (plot.visible && plot.stale && plot.canvas.clientWidth) draw(plot);
}

function redraw(canvases = plots.keys()) {
  for (const canvas of canvases) plots.get(canvas).stale = true;
  requestAnimationFrame(refresh);
}

async function loadPlotly() {
  const bytes = Uint8Array.from(atob(byId("library").textContent), (each) => each.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  document.head.append(element("script", {}, await new Response(unpacked).text()));
}
