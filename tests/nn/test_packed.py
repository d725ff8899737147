import pytest

import gpulab as gl
from gpulab.nn.utils import rnn
from tests.nn.twins import assert_same_facts, filled, given


def through_a_layer(lib, name, options, lengths, has_state):
    rnn, layer = lib.nn.utils.rnn, filled(lib, getattr(lib.nn, name)(3, 4, **options))
    x, first = given(lib, 4, 4, 3).requires_grad_(), options.get("batch_first", False)
    packed = rnn.pack_padded_sequence(x, lib.tensor(lengths), first, enforce_sorted=lengths == sorted(lengths)[::-1])
    start = given(lib, 2, 4, 4).requires_grad_() if has_state else None
    output, state = layer(packed, start)
    padded, found = rnn.pad_packed_sequence(output, first, -1.0, total_length=5)
    finals = state if name == "LSTM" else (state,)
    sum((each * given(lib, *each.shape)).sum() for each in (padded, *finals)).backward()
    yield packed.data, packed.batch_sizes.tolist(), padded, found, finals, x.grad, start is None or start.grad
    yield layer.weight_hh_l0.grad, rnn.pack_sequence([x[0, :1], x[1]], enforce_sorted=False).data


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "case",
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}, [1, 3, 1, 3], False),
        ("GRU", {"bidirectional": True}, [2, 1, 4, 3], True),
        ("LSTM", {"proj_size": 2}, [4, 4, 2, 2], False),
    ],
)
def test_as_in_pytorch(case):
    assert_same_facts(through_a_layer, *case, tolerance=1e-4)


@pytest.mark.parametrize("lengths", [[2, 0], [4, 1], [2], [1, 2]])
def test_lengths_that_do_not_fit(lengths):
    with pytest.raises(ValueError, match="pack_padded_sequence"):
        rnn.pack_padded_sequence(gl.ones(3, 2, 1), lengths)
