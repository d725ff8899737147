// Draws the figures of a report. Each is JSON in an attribute, where no text can end a script.
for (const element of document.querySelectorAll("[data-figure]")) {
  const figure = JSON.parse(element.dataset.figure);
  element.style.height = `${figure.layout?.height ?? 400}px`;
  Plotly.newPlot(element, figure);
}
