"""Drives a real JupyterLab or Notebook 7, with its token on, in Chromium."""

import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 240_000  # a software device may first have to compile every shader
_CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # cells out of sight are drawn too
}
_PANEL = "window.jupyterapp.shell.currentWidget"
WIDTHS = (600, 960, 1400)
_LAYOUT_FAULTS = Path(__file__).with_name("layout_faults.js").read_text(encoding="utf-8")
_FIGURES_ARE_DRAWN = """view => [...view.querySelectorAll(".js-plotly-plot, .jp-RenderedPlotly")].every(plot =>
    plot.layout?.width || Math.abs(plot.querySelector(".main-svg")?.clientWidth - plot.clientWidth) < 2)"""


def layout_faults(view, width):
    """What is cut off or printed over something else in `view`, a locator in any page, in a window this wide."""
    page = view.page
    page.set_viewport_size(page.viewport_size | {"width": width})
    page.evaluate("async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame) }")
    element = view.element_handle()
    element.owner_frame().wait_for_function(_FIGURES_ARE_DRAWN, arg=element, timeout=30_000)
    return view.evaluate(_LAYOUT_FAULTS)


def assert_readable(view, widths=WIDTHS):
    """Fails if `view`, such as `lab.output(2)` or a report's body, overflows or overlaps at one of these widths."""
    size = view.page.viewport_size
    try:
        faults = [f"at {width} px, {fault}" for width in widths for fault in layout_faults(view, width)]
    finally:
        view.page.set_viewport_size(size)
    assert not faults, "\n".join(faults)


class Lab:
    """One notebook at a time in `page`, Playwright's page. Cells are numbered from 0."""

    _numbers = itertools.count()

    def __init__(self, page, folder, address):
        self.page, self.folder, self.address, self.path = page, folder, address, None

    def open(self, *cells):
        """Opens a new notebook of these cells, each code or an nbformat cell, and waits for its kernel."""
        self.close_notebook()
        cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        kernel = {"name": "python3", "display_name": "Python 3"}
        self.path = self.folder / f"notebook{next(self._numbers)}.ipynb"
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.path)
        self._show_notebook()
        self.page.wait_for_function(f"{_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'")

    def _show_notebook(self):
        self.command("docmanager:open", path=self.path.name)

    def close_notebook(self):
        if self.path is not None:
            self.path = None
            self.page.evaluate(f"async () => {{ const p = {_PANEL}; await p.sessionContext.shutdown(); p.dispose() }}")

    def reopen_without_kernel(self):
        """Opens the notebook again as it was last saved."""
        path = self.path
        self.close_notebook()
        self.path = path
        self.command("docmanager:open", path=path.name, kernelPreference={"shouldStart": False, "canStart": False})

    def reload(self):
        """Loads the page again, as F5 does, and returns when the notebook is back."""
        self.page.reload()
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("async () => { await window.jupyterapp.restored }")
        self.command("docmanager:open", path=self.path.name)
        self.page.wait_for_function(f"{_PANEL}?.sessionContext?.session?.kernel")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name, **arguments):
        """Runs one of JupyterLab's own commands to its end."""
        self.page.evaluate(
            "async ([name, a]) => { await window.jupyterapp.commands.execute(name, a) }", [name, arguments]
        )

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def start(self, index):
        """Starts a cell, and returns while it runs."""
        self.page.evaluate(
            f"""index => {{
                {_PANEL}.content.activeCellIndex = index;
                window.running = window.jupyterapp.commands.execute("notebook:run-cell");
                const mine = window.running;
                mine.finally(() => {{ if (window.running === mine) window.running = null }});
            }}""",
            index,
        )

    def is_running(self):
        return self.page.evaluate("Boolean(window.running)")

    def wait(self):
        """Waits for the cell that was started last."""
        self.page.wait_for_function("!window.running", polling=100)

    def run(self, *indices):
        """Runs these cells, or all, in turn. An error in one fails the test."""
        for index in indices or range(self.page.locator(".jp-Notebook .jp-Cell").count()):
            self.start(index)
            self.wait()
            for output in self.outputs(index):
                assert output["output_type"] != "error", "\n".join(output["traceback"])
                assert not str(output.get("text", "")).startswith("UsageError"), output["text"]

    def outputs(self, index):
        """A cell's outputs as they would be saved."""
        return self.page.evaluate(f"i => {_PANEL}.content.widgets[i].model.toJSON().outputs ?? []", index)

    def interrupt(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.session.kernel.interrupt()")

    def save(self):
        """Saves the notebook and returns its path."""
        self.page.evaluate(f"{_PANEL}.context.save()")
        return self.path

    def set_theme(self, name):
        """Switches to the "light" or the "dark" theme."""
        theme = f"JupyterLab {name.title()}"
        self.command("apputils:change-theme", theme=theme)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def screenshot(self, path, index=None):
        """Saves a picture of one cell, or of the window."""
        (self.page if index is None else self.cell(index)).screenshot(path=path)


class Notebook7(Lab):
    """Notebook 7, where each notebook has a page of its own. JupyterLab's server serves those too."""

    def _show_notebook(self):
        self.page.goto(f"{self.address}/notebooks/{self.path.name}")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("async () => { await window.jupyterapp.restored }")


@contextmanager
def running_lab(folder, width=1280, height=1400, scale=1, python=sys.executable):
    """A Lab whose server, settings and notebooks all live in `folder`."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")  # or else Playwright's own
    expect.set_options(timeout=PATIENCE_MS)
    with _server(folder, python) as (address, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS)
        context = browser.new_context(viewport={"width": width, "height": height}, device_scale_factor=scale)
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())  # a reload asks about changes that were not saved
        page.goto(f"{address}/lab?token={token}")
        page.wait_for_function("window.jupyterapp")
        page.evaluate("async () => { await window.jupyterapp.restored; window.jupyterapp.shell.collapseLeft() }")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        yield Lab(page, folder, address)
        browser.close()


@contextmanager
def _server(folder, python):
    home, token = folder / ".jupyter", secrets.token_hex(16)
    for plugin, settings in _SETTINGS.items():
        path = home / "lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"), str(home))
    command = [
        *(python, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        *("--expose-app-in-browser", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"),
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    log = home / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | homes | {"JUPYTER_TOKEN": token}, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        port = json.loads(next(home.glob("jpserver-*.json")).read_text())["port"]
        yield f"http://127.0.0.1:{port}", token
    finally:
        server.terminate()
        server.wait()
