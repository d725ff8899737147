"""VS Code and Colab, as `imitations.js` imitates them over a real kernel. They are driven as a Lab is."""

from pathlib import Path

import plotly.offline
from playwright.sync_api import expect

_SCRIPT = Path(__file__).with_name("imitations.js").read_text(encoding="utf-8")
# What anywidget and gpulab see of Colab's own package.
_COLAB_KERNEL = """
import sys, types
manager = types.SimpleNamespace(_installed_url=None)
def enable(): manager._installed_url = "manager.min.js"
sys.modules["google.colab"] = types.ModuleType("google.colab")
sys.modules["google.colab.output"] = types.SimpleNamespace(_widgets=manager, enable_custom_widget_manager=enable)
"""


class Imitation:
    def __init__(self, page, address, name):
        self.page, self.address, self.name = page, address, name

    def open(self, *cells):
        self.cells, library = list(cells), plotly.offline.get_plotlyjs()
        self.page.goto(f"{self.address}/imitation")  # the page for a wrong address, whose origin may open sockets
        if self.name == "Colab":
            self.cells[0] = _COLAB_KERNEL + self.cells[0]
            published = f"https://cdn.plot.ly/plotly-{plotly.offline.get_plotlyjs_version()}.min.js"
            headers = {"Access-Control-Allow-Origin": "*", "Content-Type": "text/javascript; charset=utf-8"}
            self.page.route(published, lambda route: route.fulfill(body=library, headers=headers))
        else:  # VS Code's copy is not in the outputs' reach
            self.page.add_script_tag(content=f"{library}\nwindow.rendererPlotly = Plotly; delete window.Plotly")
        self.page.evaluate(_SCRIPT, self.name)

    def close_notebook(self):
        self.page.evaluate("window.imitation?.shutDown()")

    def output(self, index):
        cell = self.page.locator(f"#cell{index}")
        return cell.content_frame.locator("main") if self.name == "Colab" else cell

    def start(self, index):
        self._running = index
        self.page.evaluate("cell => imitation.start(...cell)", [index, self.cells[index]])

    def wait(self):
        expect(self.output(self._running)).to_have_attribute("data-idle", "")

    def run(self, *indices):
        for index in indices:
            self.start(index)
            self.wait()

    def interrupt(self):
        self.page.evaluate("imitation.interrupt()")

    def set_theme(self, name):
        self.page.evaluate("name => imitation.setTheme(name)", name)
