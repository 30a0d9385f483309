// Builds the page. The tables come first, since Plotly takes a moment to unpack.

byId("title").textContent = report.title || "Twinstep report";
drawOverview();
drawSeeds();
drawRunView();
drawPictures();
await loadPlotly();
drawSweep();
drawCurves();
document.body.ariaBusy = null;
