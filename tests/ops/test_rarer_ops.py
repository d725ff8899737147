"""What a row of the op table cannot show: special points, shapes set by values, long lines and einsum's plan."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.bench.case import outputs_of
from tests.helpers import assert_close, recorded_steps

SIZES = np.concatenate(
    [10.0 ** np.arange(-30, 31, 3), [0, 0.3, 0.5, 0.9, 0.99999, 1, 1.00001, 2, 3.5, 8, 89, np.inf, np.nan]]
)
POINTS = np.concatenate([SIZES, -SIZES]).astype(np.float32)


def agree(run, *arrays):
    """In values and gradients, with PyTorch in float64."""
    results = []
    for lib in (gl, torch):
        inputs = [
            lib.tensor(a.astype(float), requires_grad=True) if a.dtype.kind == "f" else lib.tensor(a) for a in arrays
        ]
        outputs = outputs_of(run(lib, *inputs))
        waves = [lib.tensor(np.cos(np.arange(x.numel(), dtype=np.float32))).reshape(x.shape) for x in outputs]
        terms = [(x * wave).sum() for x, wave in zip(outputs, waves, strict=True) if x.requires_grad]
        results.append(
            [*outputs, *(lib.autograd.grad(sum(terms), [x for x in inputs if x.requires_grad]) if terms else ())]
        )
    for found, expected in zip(*results, strict=True):
        assert f"torch.{found.dtype.name}" == str(expected.dtype).replace("float64", "float32")
        assert_close(found, expected, 2e-5 * expected.is_floating_point())


@pytest.mark.parametrize(
    "name",
    [
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "asinh",
        "acosh",
        "atanh",
        "exp2",
        "log2",
        "log10",
        "erfc",
        "erfinv",
    ],
)
def test_each_element_is_accurate_over_all_floats(name):
    expected = getattr(torch, name)(torch.tensor(POINTS).double()).float()
    np.testing.assert_allclose(getattr(gl, name)(POINTS).numpy(), expected, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("name", ["atan2", "hypot", "logaddexp", "xlogy", "fmod", "fmax", "copysign", "isclose"])
def test_each_pair_is_accurate_over_all_floats(name):
    expected = getattr(torch, name)(torch.tensor(POINTS[:, None]).double(), torch.tensor(POINTS).double()).float()
    found = getattr(gl, name)(POINTS[:, None], POINTS).float().numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-7 if name == "logaddexp" else 1e-37)


def test_logarithms_of_powers_and_whole_quotients_are_exact():
    n = gl.arange(-120, 121).float()
    assert gl.equal(n.exp2().log2(), n)
    assert gl.tensor([10**i for i in range(11)]).log10().tolist() == list(range(11))
    assert gl.equal(gl.div(n * n[130:, None], n[130:, None], rounding_mode="trunc"), n.expand(111, -1))


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_shifts_and_division_of_whole_numbers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([low + 1, low // 3, 0, 1, 77, high // 5, high], dtype)[:, None]
    by = np.array([1, 3, 7, 8, 31, 32, 33, 63, 64, 100], dtype)
    for sign in (1, -1) if low else (1,):
        for run in (lambda a, b: (a << b, a >> b), lambda a, b: (a.fmod(b), a.div(b, rounding_mode="trunc"), a // b)):
            pairs = zip(*(run(lib.tensor(values), lib.tensor(by * sign)) for lib in (gl, torch)), strict=True)
            assert all(found.tolist() == expected.tolist() for found, expected in pairs)


ZEROS = np.array([[0, 0, 0, 0], [2, 0, 3, 0], [2, 3, 0, 5], [2, 3, 0, 5], [-1, 2, 2, 0.5]], np.float32)
AT_SPECIAL_POINTS = {
    "prod": lambda lib, x: (x.prod(1), x.prod(0, keepdim=True), x[2:].prod()),
    "cumprod": lambda lib, x: (x.cumprod(1), x.cumprod(0)),
    "cdist": lambda lib, x: [lib.cdist(x, x, p) for p in (0.5, 1, 2, 3, lib.inf)],
    "cdist_by_matmul": lambda lib, x: lib.cdist(x, x, compute_mode="use_mm_for_euclid_dist"),
    "norm": lambda lib, x: [lib.linalg.vector_norm(x, p, 1) for p in (0, 0.5, 1, 2, 3, lib.inf, -lib.inf)],
    "ties": lambda lib, x: (*x.cummax(1), *x.cummin(0), x.median(), *x.median(0), x.fmax(x.flip(0))),
    "scatter_reduce": lambda lib, x: [
        (x[:2] + 0.5 * (how != "prod")).scatter_reduce(0, (x > 2).long(), x, how) for how in ("prod", "amax", "amin")
    ],
    "logcumsumexp": lambda lib, x: x.masked_fill(x == 3, -lib.inf).mul(9).logcumsumexp(1),
    "sinc": lambda lib, x: x.sinc(),
    "windows_after_a_change": lambda lib, x: ((y := x * 1).unfold(1, 3, 1), y.as_strided((3, 3), (1, 1)), y.mul_(3)),
}


@pytest.mark.parametrize("name", AT_SPECIAL_POINTS)
def test_gradients_at_zeros_and_ties(name):
    agree(AT_SPECIAL_POINTS[name], ZEROS)


BY_VALUES = {
    "masked_select": lambda lib, x, n: lib.masked_select(x, n[0] > 1),
    "unique": lambda lib, x, n: lib.unique(n, return_inverse=True, return_counts=True),
    "unique/rows": lambda lib, x, n: lib.unique(n[:, :2] % 2, return_inverse=True, return_counts=True, dim=0),
    "unique_consecutive": lambda lib, x, n: lib.unique_consecutive(n, return_inverse=True, return_counts=True),
    "bincount": lambda lib, x, n: (lib.bincount(n[0], minlength=9), lib.bincount(n[0], x[0].detach())),
    "bincount/long": lambda lib, x, n: lib.bincount(n.flatten().repeat(2001)),
    "nonzero": lambda lib, x, n: (*lib.where(n), lib.argwhere(n)),
    "repeat_interleave": lambda lib, x, n: lib.repeat_interleave(x, n[0], 1),
}


@pytest.mark.parametrize("name", BY_VALUES)
def test_shapes_that_depend_on_values(name):
    rng = np.random.default_rng(0)
    x, n = rng.standard_normal((7, 5), np.float32), rng.integers(0, 4, (7, 5))
    agree(lambda lib, x, n: (*outputs_of(BY_VALUES[name](lib, x, n)), x * 1), x, n)
    with pytest.raises(gl.CaptureError, match=f"the shape of {name.partition('/')[0]}'s result"):
        gl.capture(lambda x, n: BY_VALUES[name](gl, x, n))(gl.tensor(x), gl.tensor(n))


def test_long_lines_take_several_passes():
    rng = np.random.default_rng(0)
    x, index = rng.standard_normal(40_001, np.float32), rng.integers(0, 3, 40_001)
    agree(lambda lib, x: (*(x - 9).cummax(0), x.detach().logcumsumexp(0), x.sign().cumprod(0), x.sign().prod()), x)
    agree(lambda lib, x, i: x.new_zeros(4).scatter_reduce(0, i, x + 9, "amin", include_self=False), x, index)


@st.composite
def equations(draw):
    sizes = {letter: draw(st.sampled_from([1, 2, 3])) for letter in "abcd"}
    terms = draw(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=3))
    letters = draw(st.permutations(sorted(set("".join(terms)))))
    dots = draw(st.sampled_from(["", "..."]))
    result = draw(st.sampled_from(["", f" -> {dots}{''.join(letters[: draw(st.integers(0, 4))])}", "->"]))
    batches = [draw(st.sampled_from([(), (2,), (1,), (3, 1)])) if dots else () for _ in terms]
    shapes = [(*batch, *(sizes[letter] for letter in term)) for batch, term in zip(batches, terms, strict=True)]
    return ", ".join(dots + term for term in terms) + result, shapes


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(equations())
def test_einsum_of_any_equation(case):
    equation, shapes = case
    arrays = [np.random.default_rng(i).uniform(0.5, 2, shape).astype(np.float32) for i, shape in enumerate(shapes)]
    agree(lambda lib, *x: lib.einsum(equation, *x), *arrays)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 7, 3, 8), (2, 9, 3, 8)]),
        ("bhqk,bkhd->bqhd", [(2, 3, 7, 9), (2, 9, 3, 8)]),
        ("bchw,oc->bohw", [(2, 5, 8, 8), (6, 5)]),
        ("bsd,dhk->bshk", [(2, 7, 8), (8, 3, 4)]),
        ("bshk,hkd->bsd", [(2, 7, 3, 4), (3, 4, 8)]),
    ],
)
def test_einsum_is_one_matmul_with_no_copy(equation, shapes):
    operands = [gl.randn(shape) for shape in shapes]
    with gl.fusion(False), recorded_steps() as steps:
        out = gl.einsum(equation, *operands)
    assert [step.name for step in steps] == ["matmul"]
    assert_close(out, np.einsum(equation, *(x.numpy() for x in operands)))


@pytest.mark.parametrize("equation", ["ij,jk->il", "ij->ii", "i,j", "ij,ij,ij", "ij,kj", "i1,jk", "ii,jk"])
def test_einsum_refuses_what_does_not_fit(equation):
    with pytest.raises(ValueError, match=r"^einsum: "):
        gl.einsum(equation, gl.ones(2, 3), gl.ones(3, 4))


@pytest.mark.parametrize("size", [1, 4, 17, 1031, 16_385])
def test_kthvalue_picks_what_a_stable_sort_does(size):
    pool = np.array([-np.inf, -2, -0.0, 0, 1e-30, 3, np.inf, np.nan], np.float32)
    x = np.random.default_rng(size).choice(pool, (size, 3))
    for k in {1, size // 2 + 1, size}:
        assert gl.kthvalue(x, k, 0).indices.tolist() == np.argsort(x, 0, stable=True)[k - 1].tolist()


@pytest.mark.parametrize("name", ["sign", "square"])
def test_sign_and_square_of_bools_have_pytorchs_types(name):
    actual, expected = (getattr(lib, name)(lib.tensor([True, False])).numpy() for lib in (gl, torch))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("both", [False, True])
def test_copysign_gives_the_sign_a_gradient_of_zero(both):
    def gradients(lib):
        x, signs = (
            lib.tensor([[1.0, -2.0], [3.0, 4.0]], requires_grad=both),
            lib.tensor([-1.0, 5.0], requires_grad=True),
        )
        lib.copysign(x, signs).mul(2).sum().backward()
        return [each.grad.tolist() for each in (x, signs) if each.requires_grad]

    assert gradients(gl) == gradients(torch)
