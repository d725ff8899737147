"""The entry point for `%load_ext gpulab`."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    """Adds the `%gpulab` magic. IPython calls this for `%load_ext gpulab`."""
    from gpulab.kernels import Trace
    from gpulab.notebook.magics.magic import register  # late, so that `import gpulab` does not load IPython
    from gpulab.notebook.views.trace_view import trace_panel

    register(shell)
    shell.display_formatter.formatters["text/html"].for_type(Trace, lambda trace: str(trace_panel(trace)))
