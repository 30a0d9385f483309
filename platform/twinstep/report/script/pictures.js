// Shows each series of pictures, with a slider over its steps.

function gallery(run, name) {
  const pictures = run.pictures.get(name);
  const [image, step, last] = [element("img", { alt: name }), element("output"), pictures.length - 1];
  const slider = element("input", { type: "range", min: 0, max: last, value: last, hidden: !last });
  slider.ariaLabel = `Step of ${name}`;
  slider.oninput = () => {
    const [at, url] = pictures[slider.value];
    image.src = url;
    step.value = slider.ariaValueText = `step ${at}`;
  };
  slider.oninput();
  const button = element("button", { ariaLabel: `Enlarge ${name}`, ariaPressed: "false" }, image);
  const caption = element("figcaption", {}, name, runs.length > 1 && quiet(` · ${run.name}`));
  const figure = element("figure", {}, caption, button, element("div", { className: "named" }, slider, step));
  button.onclick = () => (button.ariaPressed = figure.classList.toggle("enlarged"));
  return figure;
}

function drawPictures() {
  const names = distinct(runs.flatMap((run) => [...run.pictures.keys()]));
  const galleries = names.flatMap((name) =>
    runs.filter((run) => run.pictures.has(name)).map((run) => ({ run, figure: gallery(run, name) })),
  );
  const leftOut = report.picturesLeftOut;
  fill(byId("left-out"), leftOut > 0 && `The runs' media folders hold ${counted(leftOut, "more picture")}.`);
  watch(SELECTION, () => {
    const shown = new Set(shownRuns());
    const figures = galleries.filter(({ run }) => shown.has(run)).map(({ figure }) => figure);
    fill(byId("pictures"), figures);
    byId("picture-section").hidden = !figures.length && !leftOut;
  });
}
