import os

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gpulab as gl
from gpulab import nn
from tests.helpers import assert_close

KEYS = st.sampled_from(["a", "a.a", "0", 0, "__metadata__", "tensor", "größe", ""])
ARRAYS = arrays.arrays(
    st.sampled_from(["<f4", ">f8", "i8", "?"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
TREES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3) | ARRAYS | ARRAYS.map(np.transpose),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=60)
@given(TREES)
def test_any_nesting_comes_back(tmp_path, tree):
    gl.save(tree, tmp_path / "tree")
    np.testing.assert_equal(loaded := gl.load(tmp_path / "tree", numpy=True), tree)
    assert type(loaded) is type(tree) or isinstance(tree, np.generic)


@pytest.mark.parametrize("dtype", [gl.float16, gl.bfloat16, gl.int32, gl.bool])
def test_tensors_keep_their_type(tmp_path, dtype):
    x = gl.tensor([[0, 1, 2], [3, 0, 5]]).to(dtype).T
    gl.save({"x": x}, tmp_path / "x")
    loaded = gl.load(tmp_path / "x")["x"]
    assert (loaded.dtype, loaded.tolist()) == (dtype, x.tolist())
    assert safetensors.torch.load_file(tmp_path / "x")["x"].tolist() == x.tolist()


def test_weights_go_to_and_from_pytorch(tmp_path):
    def build(nn):
        return nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3)).eval()

    x, path = torch.randn(16, 8), tmp_path / "modèle.safetensors"
    gl.save(model := build(nn), path)
    (peer := build(torch.nn)).load_state_dict(safetensors.torch.load_file(path))
    assert_close(model(gl.tensor(x)), peer(x))
    safetensors.torch.save_file((peer := build(torch.nn)).state_dict(), path)
    model.load_state_dict(gl.load(path))
    assert_close(model(gl.tensor(x)), peer(x))


def test_pickles_are_refused(tmp_path):
    torch.save({"x": torch.zeros(1)}, tmp_path / "model.pt")
    with pytest.raises(gl.FormatError, match="never unpickles"):
        gl.load(tmp_path / "model.pt")


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    gl.save([1], path := tmp_path / "file")
    with pytest.raises(TypeError, match=r"a\.0 is a object"):
        gl.save({"a": [object()]}, path)
    assert gl.load(path) == [1]
    assert os.listdir(tmp_path) == ["file"]
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_no_cut_and_no_flipped_bit_passes_as_other_values(tmp_path):
    state = {"x": np.arange(3.0), "step": 12}
    gl.save(state, path := tmp_path / "file")
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [whole[:i] for i in range(len(whole))] + flipped:
        path.write_bytes(damaged)
        try:
            loaded = gl.load(path, numpy=True)
        except gl.FormatError as error:
            assert str(path) in str(error)
        else:
            np.testing.assert_equal(loaded, state)
