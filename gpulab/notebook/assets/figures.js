// JupyterLab shows a saved figure as a picture of the width that it once had, until the pointer reaches it.
// This element has the figures beside it drawn at once, at the width that there is now.
customElements.get("gl-figures") ?? customElements.define("gl-figures", class extends HTMLElement {
  connectedCallback() {
    requestAnimationFrame(() => {
      for (const picture of this.closest(".jp-OutputArea")?.querySelectorAll(".plot-img[src]") ?? []) {
        if (picture.style.display !== "none") picture.dispatchEvent(new Event("mouseenter"));
      }
    });
  }
});
