// Draws the frames of a LiveView. A browser that falls behind skips to the newest.

function replaceKeepingScroll(element, html) {
  const { scrollTop, scrollLeft } = element.querySelector(".gl-table") ?? {};
  element.innerHTML = html;
  element.querySelector(".gl-table")?.scrollTo(scrollLeft ?? 0, scrollTop ?? 0);
}

function render({ model, el }) {
  const [above, plot, below] = [0, 1, 2].map(() => el.appendChild(document.createElement("div")));
  el.classList.add("gl-live");
  let plotly = null, queued = false, closed = false;

  function draw() {
    queued = false;
    if (closed || !model.get("frame")) return;
    const frame = JSON.parse(model.get("frame"));
    above.innerHTML = frame.above;
    plot.style.height = `${frame.plot.layout.height}px`;
    plotly?.react(plot, { ...frame.plot, config: { ...frame.plot.config, responsive: true } });
    replaceKeepingScroll(below, frame.below);
  }

  function queue() {
    if (!queued) requestAnimationFrame(draw);
    queued = true;
  }

  model.on("change:frame", queue);
  queue();
  if (!model.get("final")) loadPlotly(model.get("library")); // an ended view has none
  window.gpulabPlotly?.then((loaded) => {
    plotly = loaded;
    queue();
  });
  return () => {
    closed = true;
    plotly?.purge(plot);
  };
}

export default { initialize, render };
