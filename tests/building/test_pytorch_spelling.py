"""A line of PyTorch in a block computes what PyTorch does, or is refused with a line that does."""

import collections
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab import nn

ROWS, SEQUENCE, IMAGE, VOLUME = (6,), (5, 8), (2, 8, 6), (2, 3, 4, 3)
LINES = {
    ROWS: [
        *("Linear(6, 1)", "Linear(6, 6)", "Linear(6, 4, False)", "Linear(6, out_features=4, bias=False)"),
        *("BatchNorm1d(6)", "BatchNorm1d(6, 1e-2, 0.5, False)", "LayerNorm(6, 0.1)", "RMSNorm(6, eps=0.1)"),
        *("ReLU(True)", "LeakyReLU(0.2, True)", "LeakyReLU(0.2, inplace=True)", "SiLU(inplace=True)", "Sigmoid()"),
        *("Dropout(0.2, inplace=True)", "GELU('tanh')", "Softplus(2, 5)", "Tanh()", "Identity()"),
        *("Unflatten(1, (2, 3))", "LogSoftmax(dim=1)", "Softmax()"),
        *("ReLU6(True)", "PReLU(6)", "ELU(0.5, True)", "SELU()", "Mish()", "GLU(1)", "LogSigmoid()", "Hardtanh(0, 1)"),
        *("Hardsigmoid()", "Hardswish()", "Linear(6, 3, device='cpu')", "RNNCell(6, 4)", "GRUCell(6, 2)"),
        "LSTMCell(6, 6, False)",
    ],
    SEQUENCE: [
        *("Conv1d(5, 16, 3)", "Conv1d(5, 5, 3, 2, 1, groups=5)", "LayerNorm([5, 8])", "Softmax(1)"),
        *("LSTM(8, 16, batch_first=True)", "LSTM(8, 6, 2, True, True)", "RNN(8, 8, 2, batch_first=True)"),
        "LSTM(input_size=8, hidden_size=3, batch_first=True, bidirectional=True)",
        *("MaxPool1d(2, 1)", "AvgPool1d(2)", "AdaptiveAvgPool1d(2)", "AdaptiveMaxPool1d(2)", "Dropout1d()"),
        *("GRU(8, 6, batch_first=True)", "ConvTranspose1d(5, 8, 2, 2)", "InstanceNorm1d(5)"),
    ],
    IMAGE: [
        *("Conv2d(2, 16, 3)", "Conv2d(2, 4, 3, 1, 1)", "Conv2d(2, 3, (3, 1))", "Conv2d(2, 4, kernel_size=3)"),
        "Conv2d(2, 4, 3, padding='same', padding_mode='reflect')",
        *("BatchNorm2d(2)", "MaxPool2d(2, 2)", "AvgPool2d(2, 1)", "AdaptiveAvgPool2d((1, 1))", "Flatten(2)"),
        *("ConvTranspose2d(2, 8, 4, 2, 1)", "GroupNorm(1, 2)", "InstanceNorm2d(2, affine=True)", "Dropout2d(0.1)"),
        *("Upsample(scale_factor=2, mode='bilinear')", "UpsamplingNearest2d(5)", "UpsamplingBilinear2d(5)"),
        *("AdaptiveMaxPool2d(2)", "PixelUnshuffle(2)", "Unfold(2)"),
    ],
    VOLUME: ["Conv3d(2, 4, 2)", "ConvTranspose3d(2, 4, 1)", "BatchNorm3d(2)", "InstanceNorm3d(2)", "Dropout3d()"],
    (4, 2, 2): ["PixelShuffle(2)"],
    (4, 4): ["Fold(3, 2)"],
}
for rank, shape in enumerate([SEQUENCE, IMAGE, VOLUME], 1):
    LINES[shape] += [f"{kind}Pad{rank}d(1)" for kind in ("Zero", "Reflection", "Replication", "Circular")]
    LINES[shape].append(f"ConstantPad{rank}d(1, 0.5)")
LINES[VOLUME] += [f"{kind}Pool3d(2)" for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")]
CASES = [(shape, line) for shape, lines in LINES.items() for line in lines]


def pytorch(code):
    return eval(code, {**vars(torch.nn), "nn": torch.nn, "OrderedDict": collections.OrderedDict}).eval()


def assert_computes_as(net, reference):
    for ours, theirs in zip(net.state_dict().values(), reference.state_dict().values(), strict=True):
        assert ours.shape == tuple(theirs.shape)
    net.load_state_dict(dict(zip(net.state_dict(), reference.state_dict().values(), strict=True)))
    x = net.example_input(2)
    expected = reference(torch.tensor(x.numpy()))
    expected = expected[0] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(net.eval()(x).numpy(), expected.detach().numpy(), atol=1e-5)


def built(shape, text, variables=None):
    net = gl.Net(shape)
    net.block("body", text, variables)
    return net


@pytest.mark.filterwarnings("ignore:Implicit dimension choice")
@pytest.mark.parametrize(("shape", "line"), CASES)
def test_each_layer_in_each_spelling(shape, line):
    reference = pytorch(line)
    plain = built(shape, line)
    assert_computes_as(plain, reference)
    for text in (f"nn.{line},", f"self.layer = torch.nn.{line}"):
        for variables in ({}, {"nn": nn}, {"nn": torch.nn, "torch": torch}):
            assert repr(built(shape, text, variables).body[0]) == repr(plain.body[0])
    assert_computes_as(built(shape, f"(0): {reference}"), reference)


def test_every_layer_that_pytorch_has_too_has_a_case():
    shared = {name for name in vars(nn) if name[0].isupper() and hasattr(torch.nn, name) and "Loss" not in name}
    others = {"Module", "ModuleList", "ModuleDict", "Sequential", "Parameter", "Embedding", "Buffer"}
    # These take several inputs, or print as a tree of layers.
    others |= {"ParameterList", "ParameterDict", "CosineSimilarity", "PairwiseDistance", "MultiheadAttention"}
    others |= {name for name in shared if name.startswith("Transformer")}
    others |= {name for name in shared if name.startswith("Lazy")}  # a block reads them as the plain ones
    assert shared - others == {line.partition("(")[0] for _, line in CASES}


MODEL = """nn.Sequential(OrderedDict([
    ("features", nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(inplace=True), nn.Conv2d(8, 3, 1))),
    ("flat", nn.Flatten()),
    ("fc", nn.Linear(3 * 6 * 4, 10)),
]))"""


def test_whole_models_as_code_and_as_printed():
    reference = pytorch(MODEL)
    for text in (MODEL, f"model = {MODEL}", str(reference)):
        net = built(IMAGE, text)
        assert list(net.body[0].state_dict()) == list(reference.state_dict())
        assert_computes_as(net, reference)
    inside = "\n".join(str(reference).splitlines()[1:-1]).lstrip()
    assert list(built(IMAGE, inside).body.state_dict()) == list(reference.state_dict())


def test_lines_from_an_init_lazy_layers_and_embeddings():
    net = built(
        5, "self.embed = nn.Embedding(9, 4, 0)\n        self.conv = nn.LazyConv1d(5, 3, 1)\n        nn.LazyLinear(2)"
    )
    reference = pytorch("Sequential(Embedding(9, 4, 0), Conv1d(5, 5, 3, 1), Linear(2, 2))")
    assert_computes_as(net, reference)


@pytest.mark.parametrize(
    ("shape", "line", "right"),
    [
        (ROWS, "nn.Linear(64, 10)", "Linear(10)"),
        (ROWS, "Linear(in_features=64, out_features=10, bias=False)", "Linear(10, bias=False)"),
        (ROWS, "nn.Linear(6, 10, fused=True)", "Linear(6, 10)"),
        (IMAGE, "nn.GroupNorm(2, 64)", "GroupNorm(2)"),
        (
            SEQUENCE,
            "nn.TransformerEncoderLayer(8, 2, 16)",
            "TransformerEncoderLayer(2, dim_feedforward=16, batch_first=True)",
        ),
        (ROWS, "BatchNorm1d(7, 0.1)", "BatchNorm1d(eps=0.1)"),
        (IMAGE, "Conv2d(3, 6, 5)", "Conv2d(6, 5)"),
        (IMAGE, "nn.Conv2d(16, 3, 1)", "Conv2d(3, 1)"),
        (SEQUENCE, "LSTM(8, 16)", "LSTM(16, batch_first=True)"),
        (SEQUENCE, "LSTM(10, 16, 2)", "LSTM(16, num_layers=2)"),
        (SEQUENCE, "nn.RNN(input_size=8, hidden_size=2)", "RNN(2, batch_first=True)"),
        (SEQUENCE, "Conv1d(5, 3, 2)", "Conv1d(3, 2)"),
        (SEQUENCE, "Conv1d(5, 3, 2)", "Conv1d(5, 3, stride=2)"),
        (IMAGE, "nn.Softmax()", "Softmax(dim=-1)"),
        (SEQUENCE, "LSTM(8, 2)", "LSTM(8, num_layers=2)"),
    ],
)
def test_a_refusal_gives_a_line_that_builds(shape, line, right):
    with pytest.raises(gl.BlockError, match=f" {re.escape(right)}"):
        built(shape, line)
    built(shape, right)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("nn.Bilinear(6, 6, 4)", "no layer called Bilinear"),
        ("Mine(\n  (fc): Linear(in_features=6, out_features=2)\n)", "does not show what its forward does"),
        ("(0-2): 3 x Linear(in_features=6, out_features=6)", r"\* 3"),
        ("nn.Sequential(*[nn.Linear(6, 6) for _ in range(2)])", r"\* 3"),
        ("nn.ModuleList([nn.Linear(6, 6)])", "no forward"),
        ("torch.nn.functional.relu", "PyTorch's"),
        ("theirs", "PyTorch's"),
        ("class Mine(nn.Module):\n    pass", "a cell of its own"),
    ],
)
def test_what_has_no_meaning_here_is_refused(text, words):
    with pytest.raises(gl.BlockError, match=words):
        built(ROWS, text, {"torch": torch, "theirs": torch.nn.Linear(6, 2)})


@settings(max_examples=60)
@given(st.sampled_from(["Conv1d", "LSTM", "RNN"]), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3))
def test_a_line_that_runs_in_pytorch_is_never_built_as_another_layer(kind, size, width, third):
    line = f"{kind}({size}, {width}, {third}{'' if kind == 'Conv1d' else ', batch_first=True'})"
    try:
        net = built((size, size + 2) if kind == "Conv1d" else (2, size), line)
    except gl.BlockError as error:
        assert "could be the input size" in str(error)
    else:
        assert [p.shape for p in net.parameters()] == [tuple(p.shape) for p in pytorch(line).parameters()]


class Gate(nn.Module):
    def __init__(self, width, scale=1.0):
        super().__init__()
        self.width, self.scale = width, scale

    def forward(self, x):
        return x * self.scale


def test_other_layers_written_in_full():
    attention, mixer, feed = built(SEQUENCE, "SelfAttention(8, 2)\nGatedDeltaNet2(8, 2)\nSwiGLU(8, 4)").body
    assert (attention.num_heads, mixer.num_heads, feed.hidden_features) == (2, 2, 4)
    with pytest.raises(gl.BlockError, match=r"write Gate\(\); if not, Gate\(scale=6\)"):
        built(ROWS, "Gate(6)", globals())


def test_a_recurrent_layer_may_read_time_first_where_that_is_so():
    assert not built(SEQUENCE, "lambda x: x.transpose(0, 1)\nnn.LSTM(8, 4)").body[1].batch_first
