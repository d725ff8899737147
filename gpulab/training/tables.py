"""pandas' tables, whose columns go by their names. pandas itself is never imported."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpulab.training.errors import ArgumentTypeError, ArgumentValueError

Names = tuple[Any, ...]


def is_table(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "select_dtypes")


def split_off_target(op: str, table: Any, name: str) -> tuple[Any, Any]:
    if not is_table(table) or name not in table.columns:
        raise ArgumentValueError(
            op, f"y={name!r} must name a column of x, which has {list(getattr(table, 'columns', ()))}"
        )
    return table.drop(columns=name), table[name]


def select(op: str, table: Any, names: Names) -> Any:
    """The columns that the model was trained on, in that order."""
    if tuple(table.columns) == names:
        return table
    if missing := [name for name in names if name not in table.columns]:
        raise ArgumentValueError(
            op,
            f"the table lacks the columns {missing}, which the model was trained on. "
            "To take its columns by position, pass table.to_numpy().",
        )
    if (chosen := table[list(names)]).shape[1] != len(names):
        repeated = list(chosen.columns[chosen.columns.duplicated()].unique())
        raise ArgumentValueError(
            op, f"the columns {repeated} cannot be matched by name, because several have that name"
        )
    return chosen


def to_array(op: str, table: Any) -> np.ndarray:
    """A missing value becomes NaN."""
    kinds = [(dtype.categories.dtype if dtype == "category" else dtype).kind for dtype in table.dtypes]
    if not set(kinds) <= set("biuf") and not (inferred := table.infer_objects()).dtypes.equals(table.dtypes):
        return to_array(op, inferred)
    if text := [name for name, kind in zip(table.columns, kinds, strict=True) if kind not in "biuf"]:
        raise ArgumentTypeError(op, f"the columns {text} do not hold numbers; classes must be numbered from 0")
    if "f" in kinds or table.isna().any(axis=None):
        with np.errstate(over="ignore"):
            return table.to_numpy(np.float32, na_value=np.nan)
    return table.to_numpy(bool if set(kinds) == {"b"} else np.int64)
