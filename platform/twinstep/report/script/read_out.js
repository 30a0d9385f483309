// Gives a plot's values as a table, at the place that the pointer or the keyboard chooses.

const MOST_READ_OUT = 24;

/** Returns the index of the value that is nearest to `x`, in an ascending list. */
function nearest(values, x) {
  const above = values.findIndex((value) => value >= x);
  if (above <= 0) return above ? values.length - 1 : 0;
  return x - values[above - 1] <= values[above] - x ? above - 1 : above;
}

/** Converts between a plot's x values and shares of its width. */
function scaleOf(canvas) {
  const { type, range } = canvas.layout.xaxis;
  const along = (share) => range[0] + share * (range[1] - range[0]);
  return {
    along,
    valueAt: (share) => (type === "log" ? 10 ** along(share) : along(share)),
    shareOf: (x) => ((type === "log" ? Math.log10(x) : x) - range[0]) / (range[1] - range[0]),
    width: canvas.clientWidth - MARGIN.l - MARGIN.r,
  };
}

/**
 * Returns the elements of a plot's read-out. The plot's `stops` are the x values that can be
 * chosen, and its `readOut` gives the `title`, `columns` and `items` of the table for one of them.
 */
function addReadOut(plot) {
  const { canvas } = plot;
  const line = element("div", { className: "cursor", hidden: true });
  const box = element("div", { className: "read-out", role: "status" });
  let index = 0;

  function show(wanted) {
    if (!plot.stops.length) return;
    index = Math.max(0, Math.min(plot.stops.length - 1, wanted));
    const { title, columns, items } = plot.readOut(plot.stops[index]);
    const more = items.length - MOST_READ_OUT;
    const rest = more > 0 && quiet(`and ${more} more`);
    fill(box, element("strong", {}, title), table(columns, items.slice(0, MOST_READ_OUT)), rest);
    const { top, bottom } = canvas.getBoundingClientRect();
    box.classList.toggle("above", bottom + box.offsetHeight > innerHeight && top > box.offsetHeight);
    const { shareOf, width } = scaleOf(canvas);
    const share = shareOf(plot.stops[index]);
    line.hidden = share < -0.001 || share > 1.001;
    line.style = `left: ${MARGIN.l + share * width}px; top: ${MARGIN.t}px; bottom: ${MARGIN.b}px`;
  }

  function hide() {
    fill(box);
    line.hidden = true;
  }

  async function zoom(factor) {
    const { along, shareOf } = scaleOf(canvas);
    const centre = shareOf(plot.stops[index]);
    const range = [along(centre - factor / 2), along(centre + factor / 2)];
    const whole = { "xaxis.autorange": true, "yaxis.autorange": true };
    await Plotly.relayout(canvas, factor ? { "xaxis.range": range } : whole);
    show(index);
  }

  function move(to) {
    show(to);
    if (line.hidden) zoom(1);
  }

  const page = () => Math.ceil(plot.stops.length / 10);
  const actions = mapOf({
    ArrowLeft: () => move(index - 1),
    ArrowRight: () => move(index + 1),
    PageUp: () => move(index - page()),
    PageDown: () => move(index + page()),
    Home: () => move(0),
    End: () => move(Infinity),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: () => zoom(0),
    Escape: hide,
  });
  canvas.onkeydown = (event) => {
    if (!actions.has(event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    if (plot.stale) draw(plot);
    if (plot.stops.length) actions.get(event.key)();
  };
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    if (plot.stale || !plot.stops.length) return;
    const { valueAt, width } = scaleOf(canvas);
    show(nearest(plot.stops, valueAt((event.clientX - canvas.getBoundingClientRect().left - MARGIN.l) / width)));
  };
  // A finger leaves when it is lifted, which is just when its owner wants to read.
  canvas.onpointerleave = (event) => (event.pointerType === "touch" ? canvas.focus() : hide());
  canvas.onfocus = () => {
    if (plot.stale) draw(plot);
    if (line.hidden) show(Infinity);
  };
  canvas.onblur = hide;
  watch(null, hide);
  return [line, box];
}
