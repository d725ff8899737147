"""Sixteen networks as people write them, from plain layers, for gpulab and PyTorch alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from gpulab.bench.case import Library
from gpulab.bench.workloads import Workload, cnn, lstm, mlp

_IMAGES = 128, 3, 32, 32
_CHARACTERS = 70


def network(lib: Library, forward: Callable[..., Any], **parts: Any) -> Any:
    """A module with these layers and parameters, which `forward` finds on its first argument."""
    module = type(forward.__name__, (lib.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def _zeros(lib: Library, *shape: int) -> Any:
    return lib.nn.Parameter(lib.zeros(*shape))


def _transformer(lib: Library, layers: int, width: int, heads: int, causal: bool) -> Any:
    nn = lib.nn

    def block(self: Any, x: Any) -> Any:
        batch, tokens, _ = x.shape
        parts = self.qkv(self.attention_norm(x)).split(width, dim=2)
        q, k, v = (part.view(batch, tokens, heads, -1).transpose(1, 2) for part in parts)
        attended = lib.F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        x = x + self.merge(attended.transpose(1, 2).contiguous().view(batch, tokens, width))
        return x + self.feed(x)

    def one() -> Any:
        attention = {"attention_norm": nn.LayerNorm(width), "qkv": nn.Linear(width, 3 * width)}
        feed = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        return network(lib, block, **attention, merge=nn.Linear(width, width), feed=nn.Sequential(*feed))

    return nn.Sequential(*(one() for _ in range(layers)), nn.LayerNorm(width))


def gpt2(lib: Library, layers: int, width: int, heads: int, length: int, vocabulary: int) -> Any:
    def gpt(self: Any, tokens: Any) -> Any:
        return self.head(self.blocks(self.embed(tokens) + self.positions))

    ends = {"embed": lib.nn.Embedding(vocabulary, width), "head": lib.nn.Linear(width, vocabulary, bias=False)}
    blocks = _transformer(lib, layers, width, heads, causal=True)
    return network(lib, gpt, positions=_zeros(lib, length, width), blocks=blocks, **ends)


def vit(lib: Library, width: int = 192) -> Any:
    def vision_transformer(self: Any, images: Any) -> Any:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = lib.cat([self.first.expand(len(images), -1, -1), patches], 1) + self.positions
        return self.head(self.blocks(tokens)[:, 0])

    learned = {"first": _zeros(lib, 1, 1, width), "positions": _zeros(lib, 65, width)}
    ends = {"patches": lib.nn.Conv2d(3, width, 4, stride=4), "head": lib.nn.Linear(width, 10)}
    return network(lib, vision_transformer, blocks=_transformer(lib, 6, width, 3, causal=False), **learned, **ends)


def _conv_norm(lib: Library, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> Any:
    conv = lib.nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return lib.nn.Sequential(conv, lib.nn.BatchNorm2d(outputs))


def _classifier(lib: Library, widths: Sequence[int], body: list[Any]) -> Any:
    nn = lib.nn
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(_conv_norm(lib, 3, widths[0]), nn.ReLU(), *body, *head)


def resnet(lib: Library, stages: Sequence[int], depth: int) -> Any:
    def residual(self: Any, x: Any) -> Any:
        return lib.F.relu(self.second(lib.F.relu(self.first(x))) + self.shortcut(x))

    def block(inputs: int, outputs: int) -> Any:
        stride = 1 if inputs == outputs else 2
        shortcut = lib.nn.Identity() if stride == 1 else _conv_norm(lib, inputs, outputs, 1, stride)
        first, second = _conv_norm(lib, inputs, outputs, 3, stride), _conv_norm(lib, outputs, outputs)
        return network(lib, residual, first=first, second=second, shortcut=shortcut)

    widths = [stages[0], *(width for width in stages for _ in range(depth))]
    return _classifier(lib, widths, [block(*pair) for pair in pairwise(widths)])


def mobilenet(lib: Library, widths: Sequence[int] = (32, 64, 128, 128, 256, 256, 512)) -> Any:
    body = []
    for inputs, outputs in pairwise(widths):
        depthwise = _conv_norm(lib, inputs, inputs, 3, 2 if widths[0] < inputs < outputs else 1, groups=inputs)
        body += [depthwise, lib.nn.ReLU(), _conv_norm(lib, inputs, outputs, 1), lib.nn.ReLU()]
    return _classifier(lib, widths, body)


def gru_by_hand(lib: Library, width: int = 64, hidden: int = 128) -> Any:
    def gated(self: Any, tokens: Any) -> Any:
        state, states = self.start.expand(len(tokens), -1), []
        for given in self.from_input(self.embed(tokens)).unbind(1):
            reset, update, new = zip(given.chunk(3, -1), self.from_state(state).chunk(3, -1), strict=True)
            kept = lib.sigmoid(update[0] + update[1])
            state = (1 - kept) * lib.tanh(new[0] + lib.sigmoid(reset[0] + reset[1]) * new[1]) + kept * state
            states.append(state)
        return self.head(lib.stack(states, 1))

    nn = lib.nn
    cell = {"from_input": nn.Linear(width, 3 * hidden), "from_state": nn.Linear(hidden, 3 * hidden)}
    ends = {"embed": nn.Embedding(_CHARACTERS, width), "head": nn.Linear(hidden, _CHARACTERS)}
    return network(lib, gated, start=_zeros(lib, 1, hidden), **cell, **ends)


def wavenet(lib: Library, width: int = 64) -> Any:
    def dilated(self: Any, tokens: Any) -> Any:
        x = self.embed(tokens).transpose(1, 2)
        for conv in self.convs:
            value, gate = conv(x).chunk(2, 1)
            x = x + lib.tanh(value) * lib.sigmoid(gate)
        return self.head(x.transpose(1, 2))

    nn = lib.nn
    convs = nn.ModuleList([nn.Conv1d(width, 2 * width, 3, padding=2**i, dilation=2**i) for i in range(6)])
    return network(
        lib, dilated, embed=nn.Embedding(_CHARACTERS, width), convs=convs, head=nn.Linear(width, _CHARACTERS)
    )


def _text(name: str, build: Any, shape: tuple[int, int], vocabulary: int = _CHARACTERS, **options: bool) -> Workload:
    return Workload(name, build, shape, name.endswith("_mixed"), tokens=True, classes=vocabulary, **options)


def _gpt2(name: str, batch: int, layers: int, width: int, heads: int, length: int, vocabulary: int) -> Workload:
    return _text(name, lambda lib: gpt2(lib, layers, width, heads, length, vocabulary), (batch, length), vocabulary)


_resnet20 = partial(resnet, stages=(16, 32, 64), depth=3)
_resnet18 = partial(resnet, stages=(64, 128, 256, 512), depth=2)

ARCHITECTURES = [
    Workload("mlp_300", partial(mlp, sizes=(300, 500, 120, 7)), (96, 300), classes=7),
    Workload("cnn_48", partial(cnn, channels=(3, 48, 96), side=32), (64, 3, 32, 32)),
    _text("lstm_192", partial(lstm, width=96, hidden=192, vocabulary=_CHARACTERS), (48, 100), compiles=False),
    _gpt2("gpt_192_mixed", 12, 3, 192, 6, 200, _CHARACTERS),
    _gpt2("nanogpt_cpu", 12, 4, 128, 4, 64, 65),
    _gpt2("nanogpt_baby_mixed", 64, 6, 384, 6, 256, 65),
    _gpt2("gpt2_124m_mixed", 4, 12, 768, 12, 1024, 50304),
    Workload("vit_mixed", vit, _IMAGES, mixed=True),
    Workload("resnet20", _resnet20, _IMAGES),
    Workload("resnet20_mixed", _resnet20, _IMAGES, mixed=True),
    Workload("resnet18", _resnet18, _IMAGES),
    Workload("resnet18_mixed", _resnet18, _IMAGES, mixed=True),
    Workload("mobile_mixed", mobilenet, _IMAGES, mixed=True),
    _text("gru_by_hand", gru_by_hand, (32, 32)),
    _text("wavenet_mixed", wavenet, (16, 1024)),
    Workload("field_mixed", partial(mlp, sizes=(32, 64, 64, 64, 64, 16)), (65536, 32), mixed=True, classes=16),
]
