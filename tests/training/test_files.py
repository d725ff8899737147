import io
import os
import sys
from argparse import Namespace
from pathlib import Path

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


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_checkpoint_of_pytorchs_loads(tmp_path, as_zip):
    theirs, ours = torch.nn.Linear(3, 2), nn.Linear(3, 2)
    theirs(torch.ones(3)).sum().backward()
    (their_adam := torch.optim.Adam(theirs.parameters())).step()
    rest = {"args": Namespace(lr=0.1), "more": (torch.arange(6.0).bfloat16().view(2, 3).T, [7])}
    state = {"model": theirs.state_dict(), "optimizer": their_adam.state_dict()} | rest
    torch.save(state, tmp_path / "model.pt", _use_new_zipfile_serialization=as_zip)
    loaded = gl.load(tmp_path / "model.pt", map_location="cuda:0", weights_only=True)
    ours.load_state_dict(loaded["model"])
    (adam := gl.optim.Adam(ours.parameters())).load_state_dict(loaded["optimizer"])
    assert_close(ours.weight, theirs.weight)
    assert_close(adam.state[ours.bias]["exp_avg"], their_adam.state[theirs.bias]["exp_avg"])
    half, numbers = loaded["more"]
    assert (half.dtype, half.tolist(), numbers, loaded["args"].lr) == (gl.bfloat16, [[0, 3], [1, 4], [2, 5]], [7], 0.1)


def test_what_cannot_be_read_of_pytorchs_files(tmp_path, monkeypatch):
    torch.save(torch.nn.Linear(1, 1), path := tmp_path / "model.pt")
    with pytest.raises(gl.FormatError, match=r"save model\.state_dict\(\) instead"):
        gl.load(path, weights_only=False)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(gl.FormatError, match="truncated"):
        gl.load(path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(gl.FormatError, match="needs PyTorch"):
        gl.load(path)


def test_a_programs_settings_are_saved_too_and_to_a_stream():
    stored = gl.load(Path(__file__).parents[1] / "fixtures/version2/settings.safetensors")
    settings = Namespace(device=gl.device("cuda"), dtype=gl.float16, out=Path("a/é"), skip={1, 2}, text='{"set": 1}')
    gl.save(obj={"args": settings, "x": gl.ones(1)}, f=(stream := io.BytesIO()))
    stream.seek(0)
    loaded = gl.load(stream, "cpu")
    assert (loaded["args"], loaded["x"].tolist()) == (settings, [1]) == (stored["args"], stored["x"].tolist())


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
