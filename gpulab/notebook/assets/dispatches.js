// Sorts a table of dispatches and shows the one that is selected. It needs no kernel: the details are in the page.
{
  const enliven = async (view) => {
    const rows = [...view.querySelectorAll("tr[data-row]")];
    const body = rows[0].parentElement, detail = view.querySelector(".gl-detail");
    const packed = Uint8Array.from(atob(detail.dataset.packed), (letter) => letter.charCodeAt(0));
    const { details, files } = await new Response(
      new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip")),
    ).json();

    function showFile(tab) {
      for (const other of detail.querySelectorAll("[data-file]")) other.setAttribute("aria-selected", other === tab);
      const code = detail.querySelector(".gl-glsl");
      code.innerHTML = files[tab.dataset.file];
      const preamble = code.textContent.match(/^#version.*\n(#.*\n)*/)?.[0].split("\n").length ?? 1;
      code.scrollTop = (preamble - 1) * parseFloat(getComputedStyle(code).lineHeight);
    }

    function select(number) {
      const chosen = rows.find((row) => row.dataset.row === String(number));
      if (!chosen) return;
      for (const row of rows) row.setAttribute("aria-selected", row === chosen);
      detail.innerHTML = details[number];
      showFile(detail.querySelector("[data-file]"));
      const box = body.closest(".gl-table"), top = chosen.offsetTop - 2 * chosen.offsetHeight;
      if (top < box.scrollTop || top > box.scrollTop + box.clientHeight - 3 * chosen.offsetHeight) box.scrollTop = top;
    }

    function sort(header) {
      const column = header.cellIndex, order = header.getAttribute("aria-sort");
      const descending = order ? order === "ascending" : column > 0 && header.classList.contains("gl-number");
      const key = new Map(rows.map((row) => [row, JSON.parse(row.dataset.keys)[column] ?? row.cells[column].textContent]));
      const compare = (a, b) => (typeof a === "number" ? a - b : a.localeCompare(b, undefined, { numeric: true }));
      body.append(...rows.sort((a, b) => compare(key.get(a), key.get(b)) * (descending ? -1 : 1)));
      for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    }

    view.addEventListener("click", ({ target }) => {
      const [header, tab, row] = [".gl-rows th", "[data-file]", "[data-row]"].map((kind) => target.closest(kind));
      if (header) sort(header);
      else if (tab) showFile(tab);
      else if (row) select(row.dataset.row);
    });

    // The figure is an output of its own, drawn at a time of its own, so it is met when the pointer first reaches it.
    const met = new WeakSet();
    (view.closest(".jp-OutputArea") ?? document).addEventListener("pointerover", ({ target }) => {
      const plot = target.closest?.(".js-plotly-plot");
      if (plot?.layout?.meta !== view.dataset.name || met.has(plot)) return;
      met.add(plot);
      plot.on("plotly_click", ({ points }) => select(points[0].customdata));
    });

    select(rows[0].dataset.row);
  };

  // An element of its own finds each table, wherever a front end runs this script: VS Code has no `currentScript`.
  customElements.get("gl-dispatches") ?? customElements.define("gl-dispatches", class extends HTMLElement {
    connectedCallback() {
      this.started ??= enliven(this.closest(".gl-view"));
    }
  });
}
