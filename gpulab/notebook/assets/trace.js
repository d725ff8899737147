// Names the element and the thread under the pointer, in place of a picture's caption. It needs no kernel.
{
  const unpacked = new WeakMap();
  const unpack = (image) => {
    const bytes = Uint8Array.from(atob(image.dataset.cells), (letter) => letter.charCodeAt(0));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  };

  const describe = ({ name, wrap, rows, columns, threads, counts }, row, column) => {
    const thread = threads[row][column];
    if (name === undefined) return thread < 0 ? "no thread" : `thread ${thread}`;
    const index = wrap ? `[${rows[row] * wrap + columns[column]}]` : `[${rows[row]}][${columns[column]}]`;
    const others = counts[row][column] > 1 ? ` and ${counts[row][column] - 1} more` : "";
    return `${name}${index}: ${thread < 0 ? "no thread" : `thread ${thread}${others}`}`;
  };

  const enliven = (image) => {
    const caption = image.nextElementSibling, text = caption.textContent;
    image.addEventListener("pointermove", async ({ offsetX, offsetY }) => {
      if (!unpacked.has(image)) unpacked.set(image, unpack(image));
      const cells = await unpacked.get(image);
      if (!image.matches(":hover")) return;
      const at = (share, { length }) => Math.max(0, Math.min(Math.floor(share * length), length - 1));
      caption.style.minHeight = `${caption.offsetHeight}px`;
      const row = at(offsetY / image.clientHeight, cells.threads);
      caption.textContent = describe(cells, row, at(offsetX / image.clientWidth, cells.threads[0]));
    });
    image.addEventListener("pointerleave", () => (caption.textContent = text));
  };

  customElements.get("gl-trace") ?? customElements.define("gl-trace", class extends HTMLElement {
    connectedCallback() {
      this.started ??= [...this.closest(".gl-view").querySelectorAll("img[data-cells]")].map(enliven);
    }
  });
}
