import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.notebook.jupyterlab import running_lab


@pytest.fixture
def shell(tmp_path):
    """A fresh IPython with the extension, `gl`, `nn`, `F` and `np`. `shell.run(cell)` returns or raises as it does."""
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path / "ipython"))

    def run(cell):
        outcome = shell.run_cell(cell, store_history=True)
        outcome.raise_error()
        return outcome.result

    shell.run = run
    run("%load_ext gpulab\nimport numpy as np, gpulab as gl, gpulab.nn.functional as F\nfrom gpulab import nn")
    yield shell
    shell.reset()
    shell.cleanup()
    InteractiveShell.clear_instance()


@pytest.fixture(scope="session")
def lab_session(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def lab(lab_session):
    """JupyterLab in Chromium. Tests that take it are marked `xdist_group("browser")`, so that it starts once."""
    yield lab_session
    lab_session.close_notebook()
