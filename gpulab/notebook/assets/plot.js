// Draws a figure in a front end that does not know plotly's own type of output.
customElements.get("gl-plot") ?? customElements.define("gl-plot", class extends HTMLElement {
  connectedCallback() {
    this.started ??= this.draw();
  }

  async draw() {
    const { library, figure: { data, layout, config } } = JSON.parse(this.dataset.plot);
    const plotly = await loadPlotly(library).catch(() => null);
    if (!plotly) return this.replaceChildren(`This figure needs ${library.src}, which could not be loaded.`);
    const plot = document.createElement("div");
    plot.style.height = `${layout.height}px`;
    this.replaceChildren(plot);
    plotly.newPlot(plot, data, layout, { ...config, responsive: true });
  }
});
