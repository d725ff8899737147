// Puts plotly's figures in the place of the static ones. Each is JSON in an attribute, where no text can end a script.
for (const element of document.querySelectorAll("[data-figure]")) {
  const { data, layout = {}, config } = JSON.parse(element.dataset.figure);
  delete layout.width;
  element.replaceChildren();
  element.style.height = `${layout.height ?? 400}px`;
  Plotly.newPlot(element, data, layout, { ...config, responsive: true, showSendToCloud: false });
}
