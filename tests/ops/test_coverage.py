"""Every public op has a row in the op table, or a reason not to."""

import inspect

import gpulab as gl
from gpulab.bench.cases import all_cases

# Other tests cover these. They have no value that a reference could predict, or are the way in.
UNTABLED = {"tensor", "as_tensor", "from_numpy", "from_dlpack", "empty", "empty_like", "logspace"}
UNTABLED |= {"dropout", "dropout1d", "dropout2d", "dropout3d", "gumbel_softmax"}
UNTABLED |= {"tril_indices", "triu_indices", "rand", "randn", "randint", "randperm", "rand_like", "randn_like"}
UNTABLED |= {"randint_like", "seed", "manual_seed", "initial_seed", "get_rng_state", "set_rng_state", "fork_rng"}
# These give Python's values, or a shape that depends on values. A row must be captured.
UNTABLED |= {"equal", "allclose", "is_tensor", "numel", "is_floating_point", "result_type", "broadcast_shapes"}
UNTABLED |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
UNTABLED |= {f"{verb}_float32_{op}_precision" for verb in ("get", "set") for op in ("matmul", "convolution")}


def test_every_public_op_has_a_row():
    public = {
        value.__name__.rstrip("_")
        for module in (gl, gl.linalg, gl.nn.functional)
        for value in vars(module).values()
        if inspect.isfunction(value)
        and inspect.unwrap(value).__module__.startswith(("gpulab.ops", "gpulab.linalg"))
        and (module is not gl.linalg or value.__name__ in module.__all__)
    }
    assert len(public) > 200
    assert public - UNTABLED - {case.op for case in all_cases()} == set()
