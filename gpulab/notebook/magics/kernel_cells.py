"""The kernels that `%%gpulab kernel` cells have made, each with its variable and its panel."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from IPython.display import DisplayHandle

from gpulab.errors import LimitError, ShaderError
from gpulab.kernels import Kernel, KernelOp
from gpulab.kernels.listing import Listing, normalised
from gpulab.notebook.html import theme
from gpulab.notebook.views import kernel_views

# By the name on the cell, since its variable may have been given to something else, such as the op made from it.
_made: weakref.WeakKeyDictionary[Any, dict[str, Kernel]] = weakref.WeakKeyDictionary()


def listing_of(cell: str | None) -> Listing:
    return Listing(normalised(cell or ""), "the cell", first_line=2)


def define(name: str, listing: Listing, guard: bool, shell: Any) -> None:
    """Makes or edits the kernel of this name, and shows it."""
    kernel, remark = make(name, listing, guard, shell)
    panel = DisplayHandle()
    panel.display(_bundle(kernel, remark), raw=True)
    kernel.on_tuned = functools.partial(_redraw, panel, kernel, remark)


def make(name: str, listing: Listing, guard: bool, shell: Any) -> tuple[Kernel, str]:
    """The kernel of this name, which is new or the one that a cell made before, edited; and a remark on it."""
    made = _made.setdefault(shell, {})
    if name not in made and isinstance(own := shell.user_ns.get(name), Kernel) and own.name == name:
        made[name] = own  # from gl.Kernel
    if name in made:
        try:
            made[name].edit(listing, guard=guard)
        except (ShaderError, LimitError) as error:
            raise type(error)(
                f"{error}\nUntil it is mended, calls of {name} run the text that last compiled."
            ) from None
    else:
        made[name] = Kernel(listing, name, guard=guard)
    kernel, held, remark = made[name], shell.user_ns.get(name), ""
    if _is_op_of(held, kernel):
        remark = f"{name} stays an op, with gradients from {', '.join(each.name for each in held.backwards)}."
    else:
        shell.user_ns[name] = kernel
    return kernel, remark


def _is_op_of(value: Any, kernel: Kernel) -> bool:
    if not (isinstance(value, KernelOp) and value.forward is kernel):
        return False
    try:
        value.paired()
    except ShaderError:  # the name now stands for a kernel of another kind
        return False
    return True


def _bundle(kernel: Kernel, remark: str) -> dict[str, Any]:
    return theme.bundle(kernel_views.kernel_panel(kernel, remark), repr(kernel))


def _redraw(panel: DisplayHandle, kernel: Kernel, remark: str) -> None:
    panel.update(_bundle(kernel, remark), raw=True)
