"""Every layer loads the state_dict of its PyTorch twin, and then gives the twin's results and gradients."""

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab import nn
from gpulab.bench.case import outputs_of
from tests.helpers import assert_close, poison_free_memory

IMAGES, SEQUENCES, TOKENS, VOLUMES = (3, 4, 7, 6), (3, 4, 11), (3, 5, 8), (2, 4, 3, 4, 5)
RANKS = list(enumerate([SEQUENCES, IMAGES, VOLUMES], 1))
ACTIVATIONS = ["relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu"]


class Written(torch.nn.Module):
    """The twin of a layer that PyTorch lacks: its formula, over PyTorch's layers."""

    def __init__(self, formula, children):
        super().__init__()
        self.formula = formula
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.formula(x, *self.children())


def same(name, shape, *args, **options):
    def make(library):
        return getattr(library, name)(*args, **options)

    return pytest.param(make, make, shape, id="-".join([name, *options]))


def activated(name, shape, activation, *args):
    def twin(library):
        layer = getattr(library, name)(*args)
        layer.register_forward_hook(lambda _, __, out: getattr(library.functional, activation)(out))
        return layer

    return pytest.param(
        lambda _: getattr(nn, name)(*args, activation=activation), twin, shape, id=f"{name}-{activation}"
    )


def parallel(combine, formula, shape, branches):
    def twin(library):
        children = {str(i): branch for i, branch in enumerate(branches(library))}
        return Written(lambda x, *layers: formula([layer(x) for layer in layers]), children)

    return pytest.param(lambda _: nn.Parallel(*branches(nn), combine=combine), twin, shape, id=f"Parallel-{combine}")


def dense(library):
    return library.Linear(8, 6), library.Linear(8, 6, bias=False)


def stack(library):
    layers = library.Conv2d(4, 5, 3), library.BatchNorm2d(5), library.Tanh(), library.Flatten(), library.Linear(100, 3)
    layers[0].bias = None  # the normalisation would leave it a gradient of pure rounding error
    return library.Sequential(*layers)


def swiglu_twin(library):
    children = {"gate": library.Linear(8, 9), "up": library.Linear(8, 9), "down": library.Linear(9, 8)}
    return Written(lambda x, gate, up, down: down(library.functional.silu(gate(x)) * up(x)), children)


def attention_twin(library):
    def attend(x, qkv, out):
        q, k, v = qkv(x).unflatten(-1, (6, 4)).transpose(1, 2).chunk(3, 1)
        return out(library.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    return Written(attend, {"qkv": library.Linear(8, 24, bias=False), "out": library.Linear(8, 8, bias=False)})


TWINS = [
    same("Linear", TOKENS, 8, 7),
    same("Linear", (8,), 8, 7, bias=False),
    *(activated("Linear", TOKENS, name, 8, 7) for name in ACTIVATIONS),
    activated("Conv1d", SEQUENCES, "gelu", 4, 5, 3),
    activated("Conv2d", IMAGES, "silu", 4, 3, 2),
    same("Conv1d", SEQUENCES, 4, 6, 4, padding="same", padding_mode="circular", groups=2),
    same("Conv2d", IMAGES, 4, 2, (3, 2), stride=2, padding=1, bias=False, padding_mode="reflect"),
    same("Conv2d", IMAGES[1:], 4, 4, 2, dilation=2, padding=(0, 1), groups=4, padding_mode="replicate"),
    same("MaxPool1d", SEQUENCES, 3, 2, 1, return_indices=True, ceil_mode=True),
    same("MaxPool2d", (3, 4, 8, 6), 2, return_indices=True),
    same("AvgPool1d", SEQUENCES, 3, padding=1, count_include_pad=False),
    same("AvgPool2d", (3, 4, 8, 6), 2),
    same("AvgPool2d", IMAGES, 2, 1, divisor_override=3),
    same("AdaptiveAvgPool1d", SEQUENCES, 4),
    same("AdaptiveAvgPool2d", IMAGES, (3, None)),
    same("BatchNorm1d", (5, 4), 4),
    same("BatchNorm1d", SEQUENCES, 4, momentum=None, affine=False),
    same("BatchNorm2d", IMAGES, 4, eps=0.1, momentum=0.3),
    same("BatchNorm2d", IMAGES, 4, track_running_stats=False),
    same("RNN", TOKENS, 8, 6),
    same("RNN", TOKENS[1:], 8, 6, 2, nonlinearity="relu", bias=False),
    same("LSTM", TOKENS, 8, 6, num_layers=2, batch_first=True, bidirectional=True),
    same("Embedding", None, 9, 6, padding_idx=2),
    same("LayerNorm", TOKENS, (5, 8)),
    same("LayerNorm", TOKENS, 8, bias=False),
    same("RMSNorm", TOKENS, 8, eps=1e-3),
    same("Softmax", TOKENS, 1),
    same("LogSoftmax", TOKENS, -1),
    *(same(name, TOKENS) for name in ["ReLU", "LeakyReLU", "Sigmoid", "Tanh", "GELU", "SiLU", "Softplus", "Identity"]),
    same("Flatten", IMAGES),
    same("Unflatten", TOKENS, 2, (2, 4)),
    same("Dropout", TOKENS, 0.0),  # no two generators draw the same mask
    *(same(f"Dropout{rank}d", shape, 1.0) for rank, shape in RANKS),
    *(same(name, TOKENS) for name in ["ReLU6", "SELU", "Hardsigmoid", "Hardswish", "LogSigmoid", "Mish", "PReLU"]),
    same("ELU", TOKENS, 0.5),
    same("Hardtanh", TOKENS, -0.5, 0.7),
    same("GLU", IMAGES, 1),
    same("Conv3d", VOLUMES, 4, 2, 2, padding=1, padding_mode="replicate"),
    *(same(f"ConvTranspose{rank}d", shape, 4, 2, 2, 2, output_padding=1) for rank, shape in RANKS),
    same("AdaptiveMaxPool1d", SEQUENCES, 4, return_indices=True),
    same("AdaptiveMaxPool2d", IMAGES, 1),
    same("MaxPool3d", VOLUMES, (1, 2, 2)),
    same("AvgPool3d", VOLUMES, 2, 1, 1, divisor_override=3),
    same("AdaptiveAvgPool3d", VOLUMES, 1),
    same("AdaptiveMaxPool3d", VOLUMES, 2, return_indices=True),
    same("BatchNorm3d", VOLUMES, 4),
    same("GroupNorm", (5, 6), 2, 6, eps=0.1),
    same("InstanceNorm1d", SEQUENCES[1:], 4, affine=True),
    same("InstanceNorm2d", IMAGES, 4, momentum=0.3, track_running_stats=True),
    same("InstanceNorm3d", VOLUMES, 4),
    *(
        same(f"{kind}Pad{rank}d", shape, (2, 1, 0, 1, 1, 0)[: 2 * rank], *[2.5] * (kind == "Constant"))
        for kind in ["Zero", "Constant", "Reflection", "Replication", "Circular"]
        for rank, shape in RANKS
    ),
    same("Upsample", VOLUMES, scale_factor=(1.5, 2, 0.7), mode="trilinear"),
    same("UpsamplingNearest2d", IMAGES, (9, 4)),
    same("UpsamplingBilinear2d", IMAGES, scale_factor=2),
    same("PixelShuffle", (8, 3, 5), 2),
    same("PixelUnshuffle", (2, 2, 3, 6, 3), 3),
    same("Unfold", IMAGES, (2, 3), dilation=2, padding=(0, 1), stride=(2, 1)),
    same("Fold", (8, 6), (4, 7), 2, stride=2),
    same("GRU", TOKENS, 8, 6, bias=False, batch_first=True, bidirectional=True),
    same("LSTM", (2, 3, 8), 8, 6, bidirectional=True, proj_size=3),
    same("RNNCell", (3, 8), 8, 6, nonlinearity="relu"),
    same("GRUCell", (3, 8), 8, 6),
    same("LSTMCell", (8,), 8, 6, bias=False),
    same("Embedding", None, 9, 6, max_norm=2.5, scale_grad_by_freq=True),
    pytest.param(stack, stack, IMAGES, id="Sequential"),
    pytest.param(lambda _: nn.SwiGLU(8, 9, bias=True), swiglu_twin, TOKENS, id="SwiGLU"),
    pytest.param(lambda _: nn.SelfAttention(8, 2, rope=False), attention_twin, TOKENS, id="SelfAttention"),
    pytest.param(
        lambda _: nn.Residual(nn.Linear(8, 8)),
        lambda library: Written(lambda x, inner: x + inner(x), {"inner": library.Linear(8, 8)}),
        TOKENS,
        id="Residual",
    ),
    parallel("add", sum, TOKENS, dense),
    parallel("avg", lambda results: sum(results) / 2, TOKENS, dense),
    parallel("concat", lambda results: torch.cat(results, -1), TOKENS, dense),
    parallel("concat", lambda results: torch.cat(results, 1), SEQUENCES, lambda m: (m.Conv1d(4, 2, 1), m.Identity())),
]


def compare(layer, twin, array, gradients):
    wanted = gradients and array.dtype.kind == "f"
    x, twin_x = gl.tensor(array, requires_grad=wanted), torch.tensor(array, requires_grad=wanted)
    poison_free_memory()
    outputs, expected = outputs_of(layer(x)), outputs_of(twin(twin_x))
    if gradients:
        pairs = [(out, value) for out, value in zip(outputs, expected, strict=True) if value.requires_grad]
        seeds = [torch.randn_like(value) for _, value in pairs]
        gl.autograd.backward([out for out, _ in pairs], [gl.tensor(seed) for seed in seeds])
        torch.autograd.backward([value for _, value in pairs], seeds)
        for (name, own), other in zip(layer.named_parameters(), twin.parameters(), strict=True):
            assert_close(own.grad, other.grad, what=f"gradient of {name}")
    if wanted:
        assert_close(x.grad, twin_x.grad, what="gradient of the input")
    for out, value in zip(outputs, expected, strict=True):
        assert_close(out, value, what="output")


@pytest.mark.parametrize(("make", "make_twin", "shape"), TWINS)
def test_twin(make, make_twin, shape):
    layer, twin, rng = make(nn), make_twin(torch.nn).double(), np.random.default_rng(0)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter += 0.2 * torch.randn_like(parameter)  # ones and zeros would hide a weight that was not loaded
    layer.load_state_dict(twin.state_dict())

    def draw():
        return rng.integers(9, size=(3, 7)) if shape is None else rng.standard_normal(shape)

    compare(layer, twin, draw(), gradients=True)
    if list(twin.buffers()):
        compare(layer, twin, draw(), gradients=False)
        compare(layer.eval(), twin.eval(), draw(), gradients=False)
    assert list(layer.state_dict()) == list(twin.state_dict())
    for name, value in twin.state_dict().items():
        assert_close(layer.state_dict()[name], value, what=name)


def test_every_layer_has_a_twin():
    layers = {name for name, value in vars(nn).items() if isinstance(value, type) and issubclass(value, nn.Module)}
    # Containers compute nothing, the op table has the losses, and test_deltanet.py has its layer's formulas.
    others = {"Module", "ModuleDict", "ModuleList", "GatedDeltaNet2"} | {name for name in layers if "Loss" in name}
    others |= {"ParameterDict", "ParameterList", "CosineSimilarity", "PairwiseDistance", "MultiheadAttention"}
    others |= {name for name in layers if "Transformer" in name}  # these take more inputs, in test_transformer.py
    others |= {name for name in layers if name.startswith("Lazy")}  # which become the plain ones, in test_lazy.py
    assert layers - others == {twin.id.partition("-")[0] for twin in TWINS}
