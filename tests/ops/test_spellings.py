"""How code for PyTorch calls things: devices, types, NumPy's keywords, other libraries' arrays, and missing names."""

import copy
import inspect
import pickle
import re
from collections import deque

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab.errors import type_name
from tests.helpers import assert_close

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_any_device_is_the_current_one():
    x = gl.ones(2, device="cuda:0")
    assert x.device == gl.device("cpu") == gl.device(torch.device("cuda")) == gl.randn(1, device=x.device).device
    assert all(y is x for y in (x.to("cuda"), x.to(x.device, non_blocking=True), x.cuda(), x.to(gl.zeros(1)), x.to(0)))
    for y in (x.to("cuda", gl.half), x.to(device="cpu", dtype=torch.half), x.to(x.half()), x.type(gl.HalfTensor)):
        assert y.dtype is gl.float16
    assert x.to(copy=True).storage is not x.storage
    with pytest.raises(TypeError, match=r"a device or a tensor, got 'flaot'"):
        x.to("flaot")
    with pytest.raises(ValueError, match="expected a device"):
        gl.zeros(2, device=gl.float32)


@pytest.mark.parametrize(
    "ask",
    [
        lambda: gl.double,
        lambda: gl.DoubleTensor,
        lambda: gl.ones(1).double(),
        lambda: gl.ones(1).to(torch.float64),
        lambda: gl.zeros(1, dtype=np.float64),
        lambda: gl.ones(1).sum(dtype=torch.double),
    ],
)
def test_double_is_refused_by_name(ask):
    with pytest.raises((AttributeError, TypeError), match=r"(?i)has no '?(double|float64).* use float32"):
        ask()


HABITS = """
    lib.Tensor([[1, 2]]); lib.Tensor(2, 3).zero_(); lib.Tensor(); lib.FloatTensor(lib.Size([2, 1])).fill_(x[0, 1])
    lib.LongTensor([2**40, 3]); lib.ByteTensor([255]); x.new(2).zero_(); x.new([1, 2]); x.new_tensor([1, 2])
    x.new_full((2,), fill_value=3); x.new_empty(size=(0, 2)); x.type(lib.LongTensor); x.type(x.long().type())
    lib.zeros(size=(2, 3), dtype=int); lib.zeros_like(x, memory_format=lib.preserve_format); lib.full((2,), x[0, 2])
    lib.zeros(n, n); lib.arange(n); x[:n - 1]; x.narrow(1, n - 1, n); x.split(n, 1); x.topk(n); x.view(n, -1)
    lib.eye(n); lib.randint(n - 1, (2,)); lib.tensor([n, n]); lib.tensor(deque([1.5, 2])); lib.linspace(0, x[0, 2], 3)
    lib.arange(end=3); x.sum(axis=0, keepdims=True); lib.cat([x, x], axis=1); lib.mean(x=x, axis=-1)
    lib.add(input=x, other=1, alpha=n); x.flip(dims=[0]); x.permute(dims=(1, 0)); x.reshape(shape=[3, 2])
    lib.tile(input=x, dims=(2,)); x.var(False); lib.max(x, other=-x); x.split(split_size=2, dim=1)
    x.expand(size=(2, 2, 3)); x.norm(p="fro"); x.movedim((0, 1), (1, 0)); lib.add(x, 1, out=lib.empty(0))
    lib.max(x, 1, out=(lib.empty(2), lib.empty(2).long())); x.view(lib.int32); lib.where(x > 2)
    x.nonzero(as_tuple=True); lib.div(-x, 2, rounding_mode="trunc"); x.long() << 33; 99 >> x.int(); x[x[0, 1] > 0]
    x[False]; x.clone().unsqueeze_(0).transpose_(1, 2).squeeze_(); x.clone().fill_diagonal_(7); reversed(x)
    x.T.clone().repeat(3, 1).fill_diagonal_(9, wrap=True); x.scatter(1, x.long() % 3, 2.0, reduce="multiply")
    lib.tril_indices(3, 4, -1); lib.triu_indices(3, 2); lib.logspace(0, 2, 3); lib.repeat_interleave(x[0].long())
    f"{n} {x[0, 1]} {x.mean():.2f}"; 4 in x; x.size()[1:].numel(); lib.is_tensor(x); isinstance(n, lib.LongTensor)
    lib.broadcast_shapes((2, 1), 3) == (2, 3); lib.result_type(n, 1.5) is lib.float32; lib.numel(x)
    lib.is_floating_point(n)
    [getattr(lib.finfo(t), a) for t in (lib.float, lib.half, lib.bfloat16) for a in ("eps", "tiny", "min", "max")]
    [(lib.iinfo(t).min, lib.iinfo(t).max) for t in (lib.long, lib.int, lib.uint8)]; lib.pi + lib.e; -lib.inf
    x.is_sparse
    x.itemsize; lib.greater(x, 2); (x.T * 2).view(lib.int32) + 1
"""


@pytest.mark.parametrize("code", re.split(r"\s*[;\n]\s*", HABITS.strip()))
def test_habits(code):
    ours, theirs = (
        eval(code, {"lib": lib, "x": lib.tensor(A), "n": lib.tensor(2), "deque": deque}) for lib in (gl, torch)
    )
    for found, expected in zip(*(x if isinstance(x, tuple) else (x,) for x in (ours, theirs)), strict=True):
        if isinstance(expected, torch.Tensor):
            assert f"torch.{found.dtype.name}" == str(expected.dtype)
            assert_close(found, expected)
        else:
            assert found == expected


@pytest.mark.parametrize("foreign", [np.array, torch.tensor], ids=["numpy", "torch"])
def test_other_libraries_arrays_are_operands(foreign):
    x, y, index = gl.tensor(A), foreign(A), foreign([1, 0])
    pairs = [
        (x + y, A + A),
        (y * x, A * A),
        (y @ x.T, A @ A.T),
        (x == y, A == A),
        (gl.exp(y), np.exp(A)),
        (gl.cat([x, y]), np.concatenate([A, A])),
        (gl.einsum("ij,ij->i", x, y), (A * A).sum(1)),
        (gl.where(y > 2, x, other=y), A),
        (gl.linalg.norm(y), np.linalg.norm(A)),
        (x[index], A[::-1]),
        (x.index_add(0, index, y), A + A[::-1]),
        (x.clone().addcmul_(y, tensor2=y), A + A * A),
        (x.clone().copy_(y * 2), A * 2),
    ]
    for found, expected in pairs:
        assert isinstance(found, gl.Tensor)
        assert_close(found, expected)


def test_wrong_keywords_are_still_errors():
    x = gl.tensor(A)
    for call in (
        lambda: x.sum(axes=0),
        lambda: x.sum(0, axis=1),
        lambda: x.sum(dim=0, axis=1),
        lambda: gl.exp(x, axis=0),
    ):
        with pytest.raises(TypeError, match=r"unexpected keyword|multiple values"):
            call()
    with pytest.raises(ValueError, match=r"has shape \(2, 3\), but out has \(1, 2, 3\)"):
        gl.exp(x, out=gl.zeros(1, 2, 3))


def test_every_in_place_form_of_pytorchs_is_there_and_agrees():
    wanted = [name for name in dir(gl.Tensor) if name[0] != "_" and hasattr(torch.Tensor, f"{name}_")]
    assert [name for name in wanted if not hasattr(gl.Tensor, f"{name}_")] == ["as_strided"]
    for name in ("lerp_", "addcmul_", "addcdiv_"):
        results = []
        for lib in (gl, torch):
            x = lib.tensor(A / 7 + 0.1, requires_grad=True)
            y = x * 2
            assert getattr(y, name)(x.cos(), x.sin()) is y
            results.append((y, *lib.autograd.grad(y.square().sum(), x)))
        for pair in zip(*results, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8", "bool"])
def test_exchange(dtype):
    theirs = torch.tensor(A).to(getattr(torch, dtype)).T
    ours = gl.from_dlpack(theirs)
    for back in (
        torch.as_tensor(ours),
        torch.tensor(ours),
        torch.from_dlpack(ours),
        torch.tensor(np.from_dlpack(ours)),
    ):
        assert back.dtype == theirs.dtype
        assert torch.equal(back, theirs)
    assert gl.equal(gl.from_dlpack(theirs.numpy()), ours)
    with pytest.raises(BufferError, match="only have a copy"):
        np.from_dlpack(ours, copy=False)


def test_attributes_of_a_tensor_and_ops_survive_copying():
    weight = gl.nn.Parameter(gl.ones(2))
    weight.no_decay, weight.activation = True, gl.tanh
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert (type(twin), twin.no_decay, twin.activation) == (gl.nn.Parameter, True, gl.tanh)
    assert pickle.loads(pickle.dumps(gl.Tensor.sum)) is gl.Tensor.sum
    assert list(inspect.signature(gl.Tensor.add_).parameters) == ["input", "other", "alpha"]


def test_a_captured_step_sees_an_attribute_of_a_parameter_change():
    weight = gl.nn.Parameter(gl.ones(2), requires_grad=False)
    step = gl.capture(lambda: weight * weight.scale)
    for weight.scale in (2, 2, 2, 3):
        assert step().tolist() == [weight.scale] * 2


@pytest.mark.parametrize(
    ("owner", "name", "hint"),
    [
        (gl, "cuda", 'gl.device("cuda")'),
        (gl, "backends", "delete that line"),
        (gl, "distributed", "one device"),
        (gl, "compile", "gl.capture"),
        (gl, "nanmedian", "nanmean"),
        (gl.linalg, "svd", "numpy.linalg"),
        (gl.linalg, "vectornorm", "vector_norm"),
        (None, "cumsumm", "cumsum"),
        (gl.nn, "Bilinear", "Linear"),
        (gl.nn.functional, "max_unpool2d", "max_pool2d"),
        (gl.optim, "SparseAdam", "Adam"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_name_says_what_there_is(owner, name, hint):
    owner = owner or gl.zeros(1)
    assert not hasattr(owner, name)
    assert name not in dir(owner)
    with pytest.raises(AttributeError, match=f"has no '{name}'; .*{re.escape(hint)}"):
        getattr(owner, name)


def test_a_foreign_type_is_named_with_its_module():
    assert [type_name(x) for x in (1, gl.nn.ReLU(), np.zeros(1))] == ["int", "ReLU", "numpy.ndarray"]
    with pytest.raises(TypeError, match=r"got torch\._C\.Generator"):
        gl.rand(1, generator=torch.Generator())
