// Loads plotly's script once in a page. `source` is the script's bytes, or the properties of a <script> that fetches it.
function loadPlotly(source) {
  window.gpulabPlotly ??= (async () => {
    if (source.src) {
      await new Promise((onload, onerror) => {
        document.head.append(Object.assign(document.createElement("script"), source, { onload, onerror }));
      });
    } else {
      const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
      await import(url);
      URL.revokeObjectURL(url);
    }
    return window.Plotly;
  })();
  return window.gpulabPlotly;
}

