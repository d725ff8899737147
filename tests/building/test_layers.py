"""Every layer can be named in a block, and gets the input size that it would have been given by hand."""

import inspect

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn

ROWS, SEQUENCE, IMAGE, VOLUME = (6,), (5, 16), (2, 8, 6), (2, 3, 4, 5)
RANKS = list(enumerate([SEQUENCE, IMAGE, VOLUME], 1))
TWO_INPUTS = "CosineSimilarity", "PairwiseDistance", "Transformer", "TransformerDecoder", "TransformerDecoderLayer"

# A block's line, the shape of an example, and the same layer in full.
CASES = [
    ("Linear(4, activation='relu')", SEQUENCE, "Linear(16, 4, activation='relu')"),
    ("Linear(in_features=6, out_features=4)", ROWS, "Linear(6, 4)"),
    ("Conv1d(4, 3, padding=1)", SEQUENCE, "Conv1d(5, 4, 3, padding=1)"),
    ("Conv2d(4, (3, 1), 2, groups=2)", IMAGE, "Conv2d(2, 4, (3, 1), 2, groups=2)"),
    ("LayerNorm()", SEQUENCE, "LayerNorm(16)"),
    ("LayerNorm(16)", SEQUENCE, "LayerNorm(16)"),
    ("LayerNorm((5, 16))", SEQUENCE, "LayerNorm((5, 16))"),
    ("RMSNorm(1e-3)", SEQUENCE, "RMSNorm(16, 1e-3)"),
    ("BatchNorm1d()", SEQUENCE, "BatchNorm1d(5)"),
    ("BatchNorm1d", ROWS, "BatchNorm1d(6)"),
    ("BatchNorm2d(momentum=0.5)", IMAGE, "BatchNorm2d(2, momentum=0.5)"),
    ("BatchNorm2d(2)", IMAGE, "BatchNorm2d(2)"),
    ("RNN(7)", SEQUENCE, "RNN(16, 7, batch_first=True)"),
    ("LSTM(7, 2)", SEQUENCE, "LSTM(16, 7, 2, batch_first=True)"),
    ("SelfAttention(4)", SEQUENCE, "SelfAttention(16, 4)"),
    ("SelfAttention(4, 2)", SEQUENCE, "SelfAttention(16, 4, 2)"),
    ("GatedDeltaNet2(2)", SEQUENCE, "GatedDeltaNet2(16, 2)"),
    ("SwiGLU(24)", SEQUENCE, "SwiGLU(16, 24)"),
    ("Residual(Linear(6))", ROWS, "Residual(Linear(6, 6))"),
    ("Residual(\n  Linear(9),\n  Linear(6),\n)", ROWS, "Residual(Linear(6, 9), Linear(9, 6))"),
    ("Sequential(Linear(3), Linear(2))", ROWS, "Sequential(Linear(6, 3), Linear(3, 2))"),
    ("[Linear(3), Tanh()] * 2", ROWS, "Linear(6, 3), Tanh(), Linear(3, 3), Tanh()"),
    (
        "Parallel(Conv2d(3, 1), [Conv2d(1, 1), Conv2d(4, 1)])\nBatchNorm2d()",
        IMAGE,
        "Parallel(Conv2d(2, 3, 1), Sequential(Conv2d(2, 1, 1), Conv2d(1, 4, 1))), BatchNorm2d(7)",
    ),
    ("Parallel(Linear(6), Identity, combine='avg')", ROWS, "Parallel(Linear(6, 6), Identity(), combine='avg')"),
    *((line, IMAGE, line) for line in ("MaxPool2d(2)", "AvgPool2d(2, 1)", "AdaptiveAvgPool2d(1)", "Flatten()")),
    *((line, SEQUENCE, line) for line in ("MaxPool1d(2)", "AvgPool1d(4)", "AdaptiveAvgPool1d(2)", "Softmax(1)")),
    *((line, ROWS, line) for line in ("Unflatten(1, (2, 3))", "Dropout(0.25)", "LogSoftmax()", "LeakyReLU(0.2)")),
    *((f"{name}()", ROWS, f"{name}()") for name in ("ReLU", "GELU", "SiLU", "Sigmoid", "Softplus")),
    *((f"{name}()", ROWS, f"{name}()") for name in ("ReLU6", "PReLU", "ELU", "SELU", "Mish", "GLU", "LogSigmoid")),
    *((line, ROWS, line) for line in ("Hardtanh(0, 2)", "Hardsigmoid()", "Hardswish(inplace=True)")),
    ("GroupNorm(1)", IMAGE, "GroupNorm(1, 2)"),
    ("GroupNorm(2, 1e-3)", IMAGE, "GroupNorm(2, 2, 1e-3)"),
    ("GroupNorm(num_groups=5, affine=False)", SEQUENCE, "GroupNorm(5, 5, affine=False)"),
    ("nn.GroupNorm(3, 6)", ROWS, "GroupNorm(3, 6)"),
    ("Conv3d(4, 2)", VOLUME, "Conv3d(2, 4, 2)"),
    *((f"ConvTranspose{r}d(8, 4, 2, 1)", shape, f"ConvTranspose{r}d({shape[0]}, 8, 4, 2, 1)") for r, shape in RANKS),
    ("BatchNorm3d()", VOLUME, "BatchNorm3d(2)"),
    *((f"InstanceNorm{r}d(affine=True)", shape, f"InstanceNorm{r}d({shape[0]}, affine=True)") for r, shape in RANKS),
    *((f"Dropout{rank}d(0.1)", shape, f"Dropout{rank}d(0.1)") for rank, shape in RANKS),
    *(
        (line := f"{kind}Pad{rank}d(1{', 2.5' * (kind == 'Constant')})", shape, line)
        for kind in ("Zero", "Constant", "Reflection", "Replication", "Circular")
        for rank, shape in RANKS
    ),
    *(
        (line, IMAGE, line)
        for line in ("Upsample(scale_factor=2)", "UpsamplingNearest2d(9)", "UpsamplingBilinear2d(9)")
    ),
    *((line, IMAGE, line) for line in ("AdaptiveMaxPool2d(2)", "Unfold(2), AdaptiveMaxPool1d(4), Fold(3, 2)")),
    *((line := f"{kind}Pool3d(2)", VOLUME, line) for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")),
    ("PixelUnshuffle(2)\nPixelShuffle(2)", IMAGE, "PixelUnshuffle(2), PixelShuffle(2)"),
    ("GRU(7, bidirectional=True)", SEQUENCE, "GRU(16, 7, batch_first=True, bidirectional=True)"),
    ("RNNCell(4)\nGRUCell(5)\nLSTMCell(3)", ROWS, "RNNCell(6, 4), GRUCell(4, 5), LSTMCell(5, 3)"),
    ("MultiheadAttention(4)", SEQUENCE, "MultiheadAttention(16, 4, batch_first=True)"),
    ("TransformerEncoderLayer(4, 32)", SEQUENCE, "TransformerEncoderLayer(16, 4, 32, batch_first=True)"),
    (
        "TransformerEncoder(TransformerEncoderLayer(2, 8), 2, LayerNorm())",
        SEQUENCE,
        "TransformerEncoder(TransformerEncoderLayer(16, 2, 8, batch_first=True), 2, LayerNorm(16))",
    ),
]


@pytest.mark.parametrize(("text", "shape", "in_full"), CASES)
def test_a_block_makes_the_layers_that_are_written_in_full(text, shape, in_full):
    block = gl.Net(shape).block("body", text)
    expected = eval(f"Sequential({in_full})", dict(vars(nn)))
    assert list(map(repr, block)) == list(map(repr, expected))
    assert {key: x.shape for key, x in block.state_dict().items()} == {
        key: x.shape for key, x in expected.state_dict().items()
    }


def test_every_layer_of_nn_has_a_case():
    layers = {name for name, value in vars(nn).items() if inspect.isclass(value) and issubclass(value, nn.Module)}
    named = " ".join(in_full for _, _, in_full in CASES)
    others = {"Module", "ParameterDict", "ParameterList", "ModuleList", "ModuleDict", "Embedding", *TWO_INPUTS}
    others |= {name for name in layers if name.startswith("Lazy")}  # a block reads them as the plain ones
    assert {name for name in layers - others if f"{name}(" not in named and not name.endswith("Loss")} == set()


@pytest.mark.parametrize(
    ("tokens", "line"), [(11, "Embedding(4)"), (11, "Embedding(11, 4)"), (None, "Embedding(11, 4)")]
)
def test_an_embedding_makes_the_input_tokens(tokens, line):
    net = gl.Net(50, tokens)
    net.block("body", f"{line}\nLinear(3)")
    x = net.example_input(2)
    assert (x.dtype, x.numpy().max(), net.body[0].weight.shape) == (gl.int64, 10, (11, 4))
    assert net(x).shape == (2, 50, 3)


def test_recurrent_layers_chain_by_their_output():
    net = gl.Net(SEQUENCE)
    net.block("body", "LSTM(8)\nResidual(RNN(8))\nlambda x: x[:, -1]\nLinear(2)")
    lstm, residual, _, linear = net.body
    x = net.example_input(3)
    hidden = lstm(x)[0]
    expected = linear((hidden + residual.inner[0](hidden)[0])[:, -1])
    np.testing.assert_allclose(net(x).numpy(), expected.numpy(), atol=1e-6)


class Gate(nn.Module):
    def __init__(self, width, scale=1.0):
        super().__init__()
        self.linear, self.scale = nn.Linear(width, width), scale

    def forward(self, x):
        return x * self.linear(x) * self.scale


class PreNorm(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(width), inner

    def forward(self, x):
        return self.inner(self.norm(x))


class Twice(nn.Module):
    def __init__(self, inner, times=2):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(self.inner(x))


class ReadsAValue(nn.Module):
    def forward(self, x):
        return x[:, : 2 + int(x.abs().sum().item() < 0)]


def test_users_layers_functions_and_variables():
    shared = nn.Linear(5, 5)
    variables = globals() | {"width": 4, "shared": shared, "options": {"bias": False}}
    text = "Gate(0.5)\nPreNorm(Linear(width + 1, **options))\nTwice(nn.Linear(5))\ntied = shared\nF.gelu\nReadsAValue"
    net = gl.Net(ROWS)
    gate, pre_norm, twice, tied, gelu, _ = net.block("body", text, variables)
    assert (gate.linear.in_features, gate.scale) == (6, 0.5)
    assert (pre_norm.norm.weight.shape, pre_norm.inner.weight.shape, pre_norm.inner.bias) == ((6,), (5, 6), None)
    assert (twice.inner.in_features, tied.path, gelu.function) == (5, "body.tied", F.gelu)
    assert tied is shared
    assert net(net.example_input()).shape == (1, 2)


def test_a_cache_outside_the_layer_gets_its_values():
    cache = {}

    def add_positions(x):
        return x + cache.setdefault("positions", gl.arange(6.0))

    gl.Net(ROWS).block("body", "add_positions", {"add_positions": add_positions})
    assert cache["positions"].tolist() == [0, 1, 2, 3, 4, 5]
