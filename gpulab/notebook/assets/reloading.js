// JupyterLab gives a cell's outputs only to the page that ran it. In any other page, as after a reload, this code
// listens to the kernel and puts a LiveView's frames into the notebook itself, as plain outputs.

const FIGURE = "application/vnd.plotly.v1+json";
const WIDGET = "application/vnd.jupyter.widget-view+json";
const REDRAW_MS = 1000; // plotly's output takes a picture of every figure that it draws
const isOfView = (request) => (output) => output.metadata?.gpulab?.view === request.view;
const isOfRun = (request) => (output) => output.metadata?.gpulab?.message === request.message;
// Only this code marks a stage. What the kernel itself sends is first a widget, and then final.
const stageOf = ({ data, metadata }) => metadata.gpulab.stage ?? (WIDGET in data ? "widget" : "final");

class Follower {
  // The one for a widget's notebook. There is none in the page that ran the cell, or in another front end.
  static of(model) {
    const manager = model.widget_manager;
    if (!manager?.context?.model?.cells || manager.kernel.clientId === model.get("request").page) return null;
    return (manager.kernel.gpulabFollower ??= new Follower(manager.context.model, manager.kernel));
  }

  constructor(notebook, kernel) {
    Object.assign(this, { notebook, requests: new Map(), drawnAt: 0 });
    kernel.iopubMessage.connect((_, message) => this.hear(message));
  }

  follow(request) {
    this.requests.set(request.view, request);
  }

  hear({ header, parent_header, content }) {
    const request = this.requests.get(content.comm_id), { frame, final } = content.data?.state ?? {};
    if (request && final) this.place(request, JSON.parse(final), "final");
    else if (request && frame && Date.now() > this.drawnAt + REDRAW_MS) {
      const { above, plot, below } = JSON.parse(frame);
      this.drawnAt = Date.now();
      this.place(request, [{ "text/html": above }, { [FIGURE]: plot }, { "text/html": below }], "frame");
    } else if (["stream", "error", "execute_result"].includes(header.msg_type)) {
      const run = [...this.requests.values()].find(({ message }) => message === parent_header.msg_id);
      if (run) this.cellWith(isOfRun(run))?.outputs.add({ output_type: header.msg_type, ...content });
    }
  }

  cellWith(test) {
    return [...this.notebook.cells].find((cell) => cell.outputs?.toJSON().some(test));
  }

  // A notebook that was not saved during the run has no trace of the view, and then its cell is found by its id.
  place(request, bundles, stage, mayAdd = true) {
    const holder = this.cellWith(isOfView(request));
    const cell = holder ?? (mayAdd && [...this.notebook.cells].find(({ id }) => id === request.cell));
    if (!cell?.outputs) return;
    const old = cell.outputs.toJSON(), first = old.findIndex(isOfView(request));
    const before = holder && stageOf(old[first]);
    if (before === "final") return;
    const displayed = (data) => ({ output_type: "display_data", data, metadata: { gpulab: { ...request, stage } } });
    if (before === stage && cell.trusted) {
      return bundles.forEach((data, i) => {
        // plotly's output never draws a second figure, so another kind of output must have been there in between.
        if (FIGURE in data) cell.outputs.set(first + i, displayed({ "text/html": "" }));
        cell.outputs.set(first + i, displayed(data));
      });
    }
    // What an earlier run left in the file was cleared when this one began.
    const outputs = old.some(isOfRun(request)) ? old.filter((output) => !isOfView(request)(output)) : [];
    outputs.splice(holder ? first : outputs.length, 0, ...bundles.map(displayed));
    cell.outputs.clear();
    cell.trusted = true; // as running it made it: all that it now holds came from this run
    cell.outputs.fromJSON(outputs);
  }
}

function initialize({ model }) {
  const follower = Follower.of(model), request = model.get("request");
  const noteDelivery = () => {
    model.set("delivered", true);
    model.save_changes();
  };
  if (model.get("final")) {
    // Once they were delivered, outputs that are missing have been cleared or replaced on purpose.
    follower?.place(request, JSON.parse(model.get("final")), "final", !model.get("delivered"));
    noteDelivery();
  } else {
    follower?.follow(request);
    model.on("change:final", noteDelivery);
  }
}

