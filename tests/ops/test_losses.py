import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from tests.helpers import assert_close

WEIGHTS = np.array([0.5, 2, 1], np.float32)


@pytest.mark.parametrize("garbage", [np.nan, -np.inf])
@pytest.mark.parametrize("weighted", [True, False])
def test_an_ignored_row_may_hold_anything(garbage, weighted):
    logits, labels = np.random.default_rng(0).standard_normal((4, 3), np.float32), np.array([2, -100, 0, 1])
    peer = torch.tensor(logits, requires_grad=True)
    weight = torch.tensor(WEIGHTS) if weighted else None
    expected = torch.nn.functional.cross_entropy(peer, torch.tensor(labels), weight, label_smoothing=0.2)
    expected.backward()
    logits[1] = garbage
    own = gl.tensor(logits).requires_grad_()
    loss = F.cross_entropy(own, labels, gl.tensor(WEIGHTS) if weighted else None, label_smoothing=0.2)
    loss.backward()
    assert_close(loss, expected)
    assert_close(own.grad, peer.grad)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_labels_of_any_integer_type(dtype):
    logits, labels = np.random.default_rng(0).standard_normal((2, 160), np.float32), np.array([156, 3])  # 156 = -100
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels))
    assert_close(F.cross_entropy(gl.tensor(logits), labels.astype(dtype)), expected)


def compare(loss, *arrays):
    """`loss(library, *tensors)` and the gradient of its first input."""
    results = []
    for library in (gl, torch):
        first, *others = (library.tensor(np.asarray(a, np.float32 if i == 0 else None)) for i, a in enumerate(arrays))
        value = loss(library, first.requires_grad_(), *(x.float() if x.is_floating_point() else x for x in others))
        value.sum().backward()
        results.append((value, first.grad))
    for pair in zip(*results, strict=True):
        assert_close(*pair)


PROBABILITIES = np.random.default_rng(0).random((2, 4, 3))
LABELS = np.array([2, -100, 0, 1])


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("NLLLoss", {"weight": WEIGHTS, "reduction": "sum"}, LABELS),
        ("CrossEntropyLoss", {"weight": WEIGHTS, "reduce": False}, LABELS),
        ("MSELoss", {"size_average": False}, PROBABILITIES[1]),
        ("SmoothL1Loss", {"beta": 0}, PROBABILITIES[1]),
        ("HuberLoss", {"delta": 0.2}, PROBABILITIES[1]),
        ("KLDivLoss", {"reduction": "batchmean", "log_target": True}, np.log(PROBABILITIES[1])),
        ("KLDivLoss", {"reduction": "none"}, PROBABILITIES[1].round()),
        ("BCELoss", {"weight": WEIGHTS}, PROBABILITIES[1]),
        ("BCEWithLogitsLoss", {"pos_weight": WEIGHTS}, PROBABILITIES[1]),
        ("PairwiseDistance", {"p": 1, "keepdim": True}, PROBABILITIES[1]),
        ("CosineSimilarity", {"eps": 1.0}, PROBABILITIES[1, 0]),
    ],
)
def test_a_layer_has_pytorchs_options_and_keys(name, options, target):
    given = {key: torch.tensor(value) if key.endswith("weight") else value for key, value in options.items()}
    layers = {library: getattr(library.nn, name)(**given) for library in (gl, torch)}
    assert list(layers[gl].state_dict()) == list(layers[torch].state_dict())
    compare(lambda library, *x: layers[library](*x), PROBABILITIES[0], target)


@pytest.mark.parametrize(
    ("name", "options", "third"),
    [
        ("GaussianNLLLoss", {"full": True, "eps": 0.1}, [0.5, 0, 2, 1]),
        ("TripletMarginLoss", {"margin": 0.2, "swap": True}, PROBABILITIES[1, ::-1].copy()),
        ("CosineEmbeddingLoss", {"margin": 0.5, "reduction": "none"}, [1, -1, -1, 1]),
        ("MarginRankingLoss", {"margin": 0.1}, [[1, -1, 1]]),
    ],
)
def test_a_layer_of_three_inputs(name, options, third):
    compare(lambda library, *x: getattr(library.nn, name)(**options)(*x), *PROBABILITIES, third)


def test_weights_of_elements_divide_a_mean():
    compare(lambda library, a, b: library.nn.functional.mse_loss(a, b, weight=b), *PROBABILITIES)


def test_certain_probabilities_give_a_finite_loss_and_gradient():
    compare(lambda library, *x: library.nn.BCELoss(reduction="none")(*x), [0, 0, 1, 1], [0.0, 1, 0, 1])


def test_an_ignored_log_probability_may_be_infinite():
    compare(lambda library, *x: library.nn.NLLLoss()(*x), [[-np.inf, 0], [-1, -2]], [-100, 1])


def test_a_target_may_broadcast_only_to_the_inputs_shape():
    assert F.mse_loss(np.full((4, 1), 3.0), torch.ones(1)).item() == 4
    with pytest.raises(ValueError, match=r"shape \(4, 1\), but the target has \(4,\)"):
        F.huber_loss(gl.ones(4, 1), gl.ones(4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.binary_cross_entropy([1.5], [1.0]).item(), ValueError, "between 0 and 1; logits go to"),
        (lambda: F.nll_loss(gl.zeros(2, 3), [0, 3]).item(), IndexError, "nll_loss"),
        (lambda: F.mse_loss([1.0], [1.0], "sum"), TypeError, "give reduction= and the other options by name"),
        (lambda: F.smooth_l1_loss([1.0], [1.0], beta=-1), ValueError, "beta cannot be negative"),
        (lambda: F.kl_div([1.0], [1.0], reduction="batch"), ValueError, "reduction must be"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
