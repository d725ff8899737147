"""Sets a share of the examples aside for validation."""

from __future__ import annotations

import numpy as np

from gpulab.training.columns import Column
from gpulab.training.errors import ArgumentValueError
from gpulab.training.sources import ArraySource, Source


def hold_out(source: Source, share: float, drop_last: bool, from_end: bool) -> tuple[ArraySource, ArraySource]:
    """The examples for training, and `share` of them for validation: the last ones, or else a fair sample."""
    if not isinstance(source, ArraySource):
        raise ArgumentValueError(
            "fit", "only arrays can be split by validation=<share>; pass the validation batches instead"
        )
    kept = source.count - round(source.count * share) if 0 < share < 1 else 0
    if not 0 < kept < source.count:
        raise ArgumentValueError("fit", f"validation={share} of {source.count} examples leaves one side with none")

    def part(examples: np.ndarray, drop_last: bool) -> ArraySource:
        columns, keys = source.columns, source.keys
        return ArraySource(source.reader, columns, source.has_target, source.batch_size, drop_last, examples, keys)

    is_held = np.zeros(source.count, bool)
    targets = source.columns[-1] if source.has_target else None
    is_held[slice(kept, None) if from_end else _fair_sample(source.count, source.count - kept, targets)] = True
    return part(np.flatnonzero(~is_held), drop_last), part(np.flatnonzero(is_held), False)


def _fair_sample(count: int, wanted: int, targets: Column | None) -> np.ndarray:
    """Evenly spaced among the sorted targets, so that each class has its share.

    It does not follow the seed: a model that is trained again must not learn the examples that were held out.
    """
    order = np.random.RandomState(0).permutation(count)  # whose numbers no release of NumPy changes
    if targets is not None and targets.values.shape in ((count,), (count, 1)):
        order = order[np.argsort(np.asarray(targets.values).reshape(count)[order], kind="stable")]
    return order[((np.arange(wanted) + 0.5) * (count / wanted)).astype(np.int64)]
