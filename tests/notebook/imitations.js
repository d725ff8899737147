// How VS Code and Colab show a kernel's outputs, for a page on a Jupyter server. Each trait is taken from their source:
//
// VS Code  One page holds all outputs. HTML is set with innerHTML, and its scripts are then run from copies
//          (extensions/notebook-renderers). Figures go to Plotly.newPlot without their config (nteract's transform).
//          Every widget gets a model at once, whose manager has a context with no notebook; a widget is drawn on white,
//          and brings Jupyter's light colours (vscode-jupyter). An update with new metadata is unsafe there.
// Colab    Each cell's outputs are in a frame of their own. It has no renderer for figures (plotly.py sends it HTML).
//          A custom widget needs metadata that names its manager, and gets a model when it is shown, with no context or
//          kernel (colabtools, colab-cdn-widget-manager).
async (name) => {
  const FIGURE = "application/vnd.plotly.v1+json", WIDGET = "application/vnd.jupyter.widget-view+json";
  const isColab = name === "Colab";
  const [INK, PAPER] = isColab
    ? ["--colab-primary-text-color", "--colab-primary-surface-color"]
    : ["--vscode-editor-foreground", "--vscode-editor-background"];
  const STYLE = `<style>
    :root { ${INK}: rgb(33, 33, 33); ${PAPER}: rgb(255, 255, 255); }
    :root.dark { ${INK}: rgb(212, 212, 212); ${PAPER}: rgb(30, 30, 30); }
    :root { --jp-ui-font-color1: rgba(0, 0, 0, 0.87); --jp-layout-color0: white; }
    body { margin: 0 8px; color: var(${INK}); background: var(${PAPER}); }
    iframe { display: block; width: 100%; border: 0; }
    .cell-output-ipywidget-background { background: white !important; }
    table, th, tr { text-align: right; }
    thead, tr:nth-child(even) { background-color: rgba(130, 130, 130, 0.16); }
  </style>`;
  document.documentElement.innerHTML = `<head>${STYLE}</head><body></body>`;

  const headers = { "X-XSRFToken": document.cookie.match(/_xsrf=([^;]*)/)[1] };
  const kernel = `/api/kernels/${(await (await fetch("/api/kernels", { method: "POST", headers })).json()).id}`;
  const socket = new WebSocket(`ws://${location.host}${kernel}/channels`);
  socket.binaryType = "arraybuffer";
  await new Promise((onopen, onerror) => Object.assign(socket, { onopen, onerror }));

  function send(msg_type, content, metadata = {}) {
    const header = { msg_id: crypto.randomUUID(), session: "imitation", username: "", msg_type, version: "5.3" };
    socket.send(JSON.stringify({ channel: "shell", header, parent_header: {}, metadata, content }));
    return header.msg_id;
  }

  // A message with buffers is their count, their offsets, and then the JSON and the buffers themselves.
  function decode(data) {
    if (typeof data === "string") return JSON.parse(data);
    const view = new DataView(data), starts = Array.from({ length: view.getUint32(0) }, (_, i) => view.getUint32(4 * i + 4));
    const [text, ...buffers] = starts.map((start, i) => new DataView(data.slice(start, starts[i + 1])));
    return { ...JSON.parse(new TextDecoder().decode(text)), buffers };
  }

  class Model {
    state = {};
    listeners = [];
    removers = [];
    widget_manager = isColab ? {} : { context: {}, kernel: { clientId: "proxy", iopubMessage: { connect() {} } } };
    constructor(comm_id) { this.post = (data) => send("comm_msg", { comm_id, data }); }
    get(key) { return this.state[key]; }
    set(key, value) { this.state[key] = value, this.unsaved = { ...this.unsaved, [key]: value }; }
    save_changes() { this.post({ method: "update", state: this.unsaved, buffer_paths: [] }); }
    send(content) { this.post({ method: "custom", content }); }
    on(event, listener) { this.listeners.push([event, listener]); }

    hear({ method, state = {}, buffer_paths = [], content }, buffers) {
      buffer_paths.forEach(([key], i) => (state[key] = buffers[i]));
      if (method !== "echo_update") Object.assign(this.state, state);
      const events = method === "custom" ? ["msg:custom"] : method === "update" ? Object.keys(state).map((key) => `change:${key}`) : [];
      for (const [event, listener] of this.listeners) if (events.includes(event)) listener(content);
    }

    start(page) {
      page.document.head.insertAdjacentHTML("beforeend", `<style>${this.state._css ?? ""}</style>`);
      const url = page.URL.createObjectURL(new Blob([this.state._esm], { type: "text/javascript" }));
      return (this.code ??= page.eval(`import("${url}")`).then(({ default: code }) => (code.initialize?.({ model: this }), code)));
    }
  }

  const models = new Map(), places = new Map(), requests = new Map();

  async function draw(place, { data, metadata }) {
    const page = place.ownerDocument.defaultView, element = place.ownerDocument.createElement("div");
    place.clear?.();
    place.replaceChildren(element);
    if (WIDGET in data) {
      if (isColab && !metadata[WIDGET]?.colab) throw new Error("Colab does not support this widget");
      if (!isColab) element.className = "cell-output-ipywidget-background";
      const model = models.get(data[WIDGET].model_id);
      const stop = (await model.start(page)).render({ model, el: element.appendChild(place.ownerDocument.createElement("div")) });
      model.removers.push(place.clear = () => (stop(), element.remove()));
    } else if (FIGURE in data && !isColab) {
      await window.rendererPlotly.newPlot(element, data[FIGURE].data, data[FIGURE].layout, { responsive: true });
    } else if ("text/html" in data) {
      element.innerHTML = data["text/html"];
      for (const { text } of element.querySelectorAll("script")) {
        element.appendChild(Object.assign(place.ownerDocument.createElement("script"), { text })).remove();
      }
    } else element.innerText = data["text/plain"];
  }

  async function hear({ header: { msg_type }, parent_header, content, buffers }) {
    const request = requests.get(parent_header.msg_id), model = models.get(content.comm_id);
    if (msg_type === "comm_open") {
      const opened = new Model(content.comm_id);
      models.set(content.comm_id, opened), opened.hear(content.data, buffers);
      if (!isColab && opened.state._esm) await opened.start(window);
    } else if (msg_type === "comm_msg") model.hear(content.data, buffers);
    else if (msg_type === "comm_close") for (const remove of model.removers) remove();
    else if (msg_type === "display_data" || msg_type === "execute_result") {
      const place = request.area.appendChild(request.area.ownerDocument.createElement("div"));
      places.set(content.transient?.display_id, Object.assign(place, { metadata: JSON.stringify(content.metadata) }));
      await draw(place, content);
    } else if (msg_type === "update_display_data") {
      const place = places.get(content.transient.display_id);
      if (!isColab && place.metadata !== JSON.stringify(content.metadata)) throw new Error("an update changed metadata");
      await draw(place, content);
    } else if (msg_type === "error" && !content.ename.includes("Interrupt")) throw new Error(content.traceback.join("\n"));
    else if (msg_type === "stream" && content.text.startsWith("UsageError")) throw new Error(content.text);
    else if (msg_type === "status" && content.execution_state === "idle" && request) request.area.dataset.idle = "";
  }

  let heard = Promise.resolve();
  socket.onmessage = ({ data }) => (heard = heard.then(() => hear(decode(data))).catch(reportError));

  async function newArea(id) {
    const cell = Object.assign(document.createElement(isColab ? "iframe" : "div"), { id });
    if (isColab) cell.srcdoc = `<!doctype html><html class="${document.documentElement.className}">${STYLE}<main></main>`;
    const old = document.getElementById(id);
    old ? old.replaceWith(cell) : document.body.append(cell);
    if (!isColab) return cell;
    await new Promise((loaded) => (cell.onload = loaded));
    const { body } = cell.contentDocument;
    new ResizeObserver(() => (cell.style.height = `${body.scrollHeight + 20}px`)).observe(body);
    return body.firstElementChild;
  }

  window.imitation = {
    async start(index, code) {
      const id = `cell${index}`, area = await newArea(id);
      const about = isColab ? { colab: { cell_id: id } } : { cellId: id };
      requests.set(send("execute_request", { code, silent: false, allow_stdin: true }, about), { area });
    },
    interrupt: () => fetch(`${kernel}/interrupt`, { method: "POST", headers }).then(() => {}),
    shutDown: () => fetch(kernel, { method: "DELETE", headers }).then(() => {}),
    setTheme(theme) {
      const pages = [document, ...[...document.querySelectorAll("iframe")].map((frame) => frame.contentDocument)];
      for (const page of pages) page.documentElement.className = theme;
    },
  };
}
