"""Every row of the op table, on a system that has no PyTorch: `python table_values.py FILE` pickles the results."""

import pickle
import sys
from pathlib import Path

import numpy as np

from gpulab.bench.case import GPULAB, draw, outputs_of
from gpulab.bench.cases import all_cases


def results(library, run, case, precision):
    """The outputs, and then the inputs' gradients of a weighted sum of them."""
    inputs = []
    for array, spec in zip(draw(case.small), case.small, strict=True):
        is_real = array.dtype.kind == "f"
        values = array.astype(np.float32).astype(precision) if is_real else array
        inputs.append(library.tensor(values, requires_grad=is_real and not spec.fixed))
    outputs, random = outputs_of(run(library, *inputs)), np.random.default_rng(1)
    if ends := [output for output in outputs if output.requires_grad]:
        weights = [random.standard_normal(tuple(end.shape), np.float32).astype(precision) for end in ends]
        library.autograd.backward(ends, list(map(library.tensor, weights)))
    found = [x.detach() for x in outputs + [x.grad for x in inputs if x.grad is not None]]
    return [(x.float() if x.dtype == library.bfloat16 else x).numpy() for x in found]


if __name__ == "__main__":
    found = {case.name: results(GPULAB, case.run, case, np.float32) for case in all_cases()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(found))
