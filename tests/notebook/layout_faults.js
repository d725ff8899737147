// What keeps a view from being read: whatever is cut off at its sides, and text that is printed over other text.
(root) => {
  const SLACK = 1.5; // pixels
  const faults = [], texts = [];
  const isShown = (element) => element.checkVisibility({ opacityProperty: true, visibilityProperty: true });
  const corners = ({ left, right, top, bottom }) => [[left, top], [right, top], [right, bottom], [left, bottom]];
  const frame = root.getBoundingClientRect();
  const left = Math.max(frame.left, 0), right = Math.min(frame.right, document.documentElement.clientWidth);

  // The part of a box that is not scrolled out of sight. Only the view's own tables and listings may scroll.
  function inSight(box, element) {
    let { left, right, top, bottom } = box;
    for (let parent = element; parent && parent !== root; parent = parent.parentElement) {
      const isOwn = parent.parentElement.closest(".gl-view") || parent.matches("pre, summary, .jp-RenderedText");
      if (!isOwn || getComputedStyle(parent).overflowX === "visible") continue;
      const clip = parent.getBoundingClientRect();
      [left, right] = [Math.max(left, clip.left), Math.min(right, clip.right)];
      [top, bottom] = [Math.max(top, clip.top), Math.min(bottom, clip.bottom)];
    }
    return right - left > SLACK && bottom - top > SLACK ? { left, right, top, bottom } : null;
  }

  function checkSides(box, name) {
    if (box && (box.left < left - SLACK || box.right > right + SLACK)) faults.push(`${name} is cut off`);
  }

  for (const picture of root.querySelectorAll("img, canvas, svg:not(svg svg)")) {
    if (!isShown(picture)) continue;
    const box = picture.getBoundingClientRect();
    checkSides(inSight(box, picture.parentElement), `a picture (${picture.getAttribute("class") ?? picture.tagName})`);
    if (picture.matches(".plot-img") && box.width < 0.8 * picture.naturalWidth) faults.push("a figure is shrunk");
  }

  for (const text of root.querySelectorAll("svg text")) {
    if (!text.textContent.trim() || !isShown(text) || text.closest(".hoverlayer")) continue;
    const { x, y, width, height } = text.getBBox(), matrix = text.getScreenCTM(), box = text.getBoundingClientRect();
    const seen = inSight(box, text.closest("svg").parentElement), name = `"${text.textContent}"`;
    if (!seen) continue;
    const canvas = text.closest("svg").getBoundingClientRect();
    const beyond = [canvas.left - box.left, box.right - canvas.right, canvas.top - box.top, box.bottom - canvas.bottom];
    if (Math.max(...beyond) > 2 * SLACK && !text.closest(".scrollbox")) faults.push(`${name} is cut off`);
    const turned = corners({ left: x, right: x + width, top: y + SLACK, bottom: y + height - SLACK })
      .map(([x, y]) => new DOMPoint(x, y).matrixTransform(matrix)).map(({ x, y }) => [x, y]);
    texts.push({ name, outline: matrix.b ? turned : corners({ ...seen, top: seen.top + SLACK, bottom: seen.bottom - SLACK }) });
  }

  for (const buttons of root.querySelectorAll(".modebar-group")) {
    texts.push({ name: "the figure's buttons", outline: corners(buttons.getBoundingClientRect()) });
  }

  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), range = new Range();
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement, name = `"${node.data.trim().slice(0, 40)}"`;
    if (!node.data.trim() || parent.closest("svg") || !isShown(parent)) continue;
    range.selectNode(node);
    for (const line of range.getClientRects()) {
      const seen = inSight(line, parent);
      checkSides(seen, name);
      // Rows scroll under a table's heading.
      if (seen && !parent.closest("th")) texts.push({ name, node, outline: corners({ ...seen, top: seen.top + SLACK }) });
    }
  }

  // Two rectangles overlap unless one of their edges' directions separates them.
  const overlap = (a, b) => [a, b].every((outline) => [0, 1].every((edge) => {
    const [dx, dy] = [0, 1].map((axis) => outline[edge + 1][axis] - outline[edge][axis]);
    const [p, q] = [a, b].map((points) => points.map(([x, y]) => (x * dx + y * dy) / Math.hypot(dx, dy)));
    return Math.min(Math.max(...p), Math.max(...q)) - Math.max(Math.min(...p), Math.min(...q)) > SLACK;
  }));
  texts.forEach((a, i) => {
    for (const b of texts.slice(0, i)) {
      if (!(a.node && a.node === b.node) && overlap(a.outline, b.outline)) faults.push(`${a.name} overlaps ${b.name}`);
    }
  });
  return [...new Set(faults)];
}
