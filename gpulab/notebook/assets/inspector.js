// The browser's side of the buffer inspector: it shows the parts that Python draws, and reports what the user does.

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

// Changes only what differs, so that a field keeps its focus, its selection and what is being typed into it.
function patch(old, fresh) {
  const children = [...fresh.childNodes];
  for (const [i, child] of children.entries()) {
    const twin = old.childNodes[i];
    if (!twin) old.append(child);
    else if (!(child instanceof HTMLElement) || twin.nodeName !== child.nodeName || twin.dataset.do !== child.dataset.do) {
      twin.replaceWith(child);
    } else {
      const { value, checked } = child;
      for (const name of twin.getAttributeNames()) if (!child.hasAttribute(name)) twin.removeAttribute(name);
      for (const each of child.attributes) {
        if (twin.getAttribute(each.name) !== each.value) twin.setAttribute(each.name, each.value);
      }
      patch(twin, child);
      if (twin.matches("input, select") && !twin.isEdited && twin.value !== value) twin.value = value;
      if (twin.type === "checkbox") twin.checked = checked;
    }
  }
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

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
      // While more is on its way, the controls would jump back to what the user has since changed.
      if (shown[name] === html || (name === "controls" && (sliding || queue.some((each) => each.do !== "hover")))) continue;
      patch(part(name), Object.assign(document.createElement("div"), { innerHTML: shown[name] = html }));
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
    target.isEdited = target.type === "number";
    if (target.type !== "range") return;
    sliding = true;
    target.nextElementSibling.value = target.value;
    report(target);
  });
  function commit(field) {
    sliding = field.isEdited = false;
    shown.controls = null; // Python may refuse the value, and then sends the same controls as before
    if (field.value === "") draw();
    else report(field);
  }

  view.addEventListener("change", ({ target }) => {
    if (target.type !== "number" || target.isEdited) commit(target);
  });
  // The notebook takes Enter for itself on its way down, so the field never hears of it.
  function onEnter(event) {
    if (event.key !== "Enter" || event.shiftKey || event.ctrlKey || event.metaKey || !view.contains(event.target)) return;
    if (!event.target.matches("input[type=number], button")) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.target.type === "number") commit(event.target);
    else event.target.click();
  }
  window.addEventListener("keydown", onEnter, true);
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
  // No message comes from a kernel that is gone. JupyterLab's connection to it knows.
  const kernel = model.widget_manager?.kernel;
  const orphan = () => view.classList.add("gl-is-orphaned");
  const onStatus = (_, status) => ["restarting", "autorestarting", "terminating", "dead"].includes(status) && orphan();
  kernel?.statusChanged?.connect(onStatus);
  kernel?.disposed?.connect(orphan);
  const sizes = new ResizeObserver(() => {
    if (view.clientWidth && Math.abs(view.clientWidth - width) > 24) send({ do: "width", value: width = view.clientWidth });
  });
  sizes.observe(view);
  draw();
  return () => {
    sizes.disconnect();
    kernel?.statusChanged?.disconnect(onStatus);
    kernel?.disposed?.disconnect(orphan);
    window.removeEventListener("keydown", onEnter, true);
  };
}

export default { render };
