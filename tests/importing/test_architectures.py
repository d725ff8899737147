import pytest

import gpulab as gl
from tests.importing.architectures import ARCHITECTURES, check_same, clear_of_kinks


@pytest.fixture(autouse=True)
def true_float32():
    """On tensor cores, convolutions keep 16 bits by default, which is too few for a tolerance of 1e-4."""
    before = gl.get_float32_convolution_precision()
    gl.set_float32_convolution_precision("highest")
    yield
    gl.set_float32_convolution_precision(before)


@pytest.mark.parametrize("make", ARCHITECTURES)
def test_matches_pytorch_in_training_and_in_evaluation(make):
    theirs, args, kwargs = clear_of_kinks(make)
    ours = gl.from_torch(theirs.train(), args, kwargs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [(name, type(x).__name__) for name, x in ours.named_modules()] == [
        (name, type(x).__name__) for name, x in theirs.named_modules()
    ]
    check_same(ours, theirs, args, kwargs)
    check_same(ours.eval(), theirs.eval(), args, kwargs)
