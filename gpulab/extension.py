"""The entry point for `%load_ext gpulab`."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    """Adds the `%gpulab` magic. IPython calls this for `%load_ext gpulab`."""
    from gpulab.notebook.magics.magic import register  # late, so that `import gpulab` does not load IPython

    register(shell)
