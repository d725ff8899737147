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
