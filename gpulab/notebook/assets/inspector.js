// The browser's side of the buffer inspector: it shows the parts that Python draws, and reports what the user does.

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

function render({ model, el }) {
  el.innerHTML = model.get("skeleton");
  const view = el.firstElementChild, shown = {};
  const part = (name) => view.querySelector(`[data-part=${name}]`);
  const [tip, box] = ["gl-tip", "gl-box"].map((name) => {
    return view.appendChild(Object.assign(document.createElement("div"), { className: name, hidden: true }));
  });
  let waiting = false, queue = [], sliding = false, press = null, hovering = false, width = 0;
  part("panes").tabIndex = 0;
  part("panes").dataset.lmSuppressShortcuts = part("controls").dataset.lmSuppressShortcuts = "true";

  // One message is under way at a time. Of a stream of hovers or slides only the newest waits.
  function send(message) {
    const passing = ["hover", "slide", "width"].includes(message.do);
    queue = [...queue.filter((each) => each.do !== "hover" && !(passing && each.do === message.do)), message];
    if (!waiting) sendNext();
  }

  function sendNext() {
    const message = queue.shift();
    waiting = Boolean(message);
    view.setAttribute("aria-busy", waiting && message.do !== "hover");
    if (message) model.send(message);
  }

  function draw() {
    for (const [name, html] of Object.entries(model.get("parts"))) {
      if (shown[name] === html || (name === "controls" && sliding)) continue;
      const element = part(name), { scrollTop } = element, focused = document.activeElement;
      const twin = (each) => each.dataset.do === focused.dataset.do && each.dataset.axis === focused.dataset.axis
        && (each.tagName !== "BUTTON" || each.value === focused.value);
      const hadFocus = element !== focused && element.contains(focused);
      element.innerHTML = shown[name] = html;
      element.scrollTop = scrollTop;
      if (hadFocus) [...element.querySelectorAll("[data-do]")].find(twin)?.focus({ preventScroll: true });
    }
    const list = part("listing"), chosen = list.querySelector("[aria-pressed=true]");
    const top = chosen?.offsetTop ?? 0;
    if (top < list.scrollTop || top > list.scrollTop + list.clientHeight - 20) list.scrollTop = top - 60;
  }

  function report({ dataset, type, checked, value }) {
    if (value !== "" || type === "submit") {
      send({ do: dataset.do, axis: Number(dataset.axis ?? 0), value: type === "checkbox" ? checked : value });
    }
  }

  function pointIn(picture, { clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(picture.getScreenCTM().inverse());
    return [x, y];
  }

  function place(element, left, top, size = {}) {
    const origin = view.getBoundingClientRect();
    Object.assign(element.style, { left: `${left - origin.left}px`, top: `${top - origin.top}px` }, size);
  }

  view.addEventListener("click", ({ target }) => {
    const button = target.closest("button[data-do]");
    if (button) report(button);
  });
  view.addEventListener("input", ({ target }) => {
    if (target.type !== "range") return;
    sliding = true;
    target.nextElementSibling.value = target.value;
    report(target);
  });
  view.addEventListener("change", ({ target }) => {
    sliding = false;
    shown.controls = null; // Python may refuse the value, and then sends the same controls as before
    report(target);
  });
  part("panes").addEventListener("keydown", (event) => {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    event.stopPropagation();
    send({ do: "move", value: ARROWS[event.key] });
  });
  view.addEventListener("pointerdown", (event) => {
    const picture = event.target.closest(".gl-picture");
    if (!picture || event.button) return;
    press = { picture, event };
    picture.setPointerCapture(event.pointerId);
  });
  view.addEventListener("pointermove", (event) => {
    const picture = event.target.closest(".gl-picture");
    hovering = Boolean(picture) && !press;
    tip.hidden ||= !hovering;
    if (press) {
      const [x, y, X, Y] = [press.event.clientX, press.event.clientY, event.clientX, event.clientY];
      place(box, Math.min(x, X), Math.min(y, Y), { width: `${Math.abs(x - X)}px`, height: `${Math.abs(y - Y)}px` });
      box.hidden = false;
    } else if (picture) {
      const onTheRight = event.clientX > view.getBoundingClientRect().right - 340;
      place(tip, event.clientX, event.clientY - 30, { transform: onTheRight ? "translateX(-100%)" : "" });
      send({ do: "hover", value: [Number(picture.dataset.pane), ...pointIn(picture, event)] });
    }
  });
  view.addEventListener("pointerleave", () => { hovering = false; tip.hidden = true; });
  view.addEventListener("pointerup", (event) => {
    if (!press) return;
    const from = pointIn(press.picture, press.event), to = pointIn(press.picture, event);
    const dragged = Math.hypot(from[0] - to[0], from[1] - to[1]) > 5;
    [press, box.hidden] = [null, true];
    part("panes").focus({ preventScroll: true });
    send(dragged ? { do: "drag", value: [...from, ...to] } : { do: "click", value: from });
  });

  model.on("change:parts", draw);
  model.on("msg:custom", ({ readout }) => {
    tip.textContent = readout;
    tip.hidden = !(readout && hovering);
    draw();
    sendNext();
  });
  const sizes = new ResizeObserver(() => {
    if (view.clientWidth && Math.abs(view.clientWidth - width) > 24) send({ do: "width", value: width = view.clientWidth });
  });
  sizes.observe(view);
  draw();
  return () => sizes.disconnect();
}

export default { render };
