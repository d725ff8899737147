"""Tiny random models of well-known kinds, and the check that an import equals its original."""

import copy

import torch
import transformers
from torch import nn

import gpulab as gl
from gpulab.importing import objects
from tests.helpers import assert_close


def images(size=16, batch=2):
    return torch.randn(batch, 3, size, size)


def tokens(length=6, batch=2):
    return torch.randint(3, 40, (batch, length))


def padding_mask(length=6):
    return (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()


def hugging_face(name, **config):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config))


class UNet(nn.Module):
    """As in diffusion models: a time embedding, group norms, attention at the bottom, and skips kept in a list."""

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(8, 8), nn.SiLU())
        self.first = nn.Conv2d(3, 8, 3, padding=1)
        self.down = nn.ModuleList(
            [nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, 2, 1)), nn.MaxPool2d(2)]
        )
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.up = nn.ModuleList([nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(16, 8, 2, 2)])
        self.last = nn.Conv2d(16, 3, 1)

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-torch.arange(4) / 2)
        x, skips = self.first(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[:, :, None, None], []
        for layer in self.down:
            skips.append(x)
            x = layer(x)
        pixels = x.flatten(2).transpose(1, 2)
        x = x + self.attention(pixels, pixels, pixels)[0].transpose(1, 2).reshape(x.shape)
        for layer in self.up:
            x = torch.cat([layer(x), skips.pop()], 1)
        return self.last(x)


TEXT = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def resnet():
    config = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    return hugging_face("ResNetForImageClassification", **config), (images(),), {}


def mobilenet():
    model = hugging_face("MobileNetV2ForImageClassification", depth_multiplier=0.25, classifier_dropout_prob=0.0)
    body = model.mobilenet_v2
    body.layer, body.conv_1x1 = body.layer[:2], nn.Sequential(nn.Conv2d(8, 8, 1), nn.Hardswish(inplace=True))
    model.classifier = nn.Linear(8, 5)
    return model, (images(),), {}


def convnext():
    config = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5}
    return hugging_face("ConvNextForImageClassification", **config), (images(),), {"labels": torch.tensor([0, 1])}


def vit():
    return hugging_face("ViTForImageClassification", **TEXT, image_size=16, patch_size=8), (images(),), {}


def swin():
    config = {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 4,
    }
    return hugging_face("SwinForImageClassification", **config, drop_path_rate=0.0), (images(),), {}


def bert():
    inputs = {"input_ids": tokens(), "attention_mask": padding_mask(), "labels": tokens()}
    return hugging_face("BertForMaskedLM", **TEXT, **NO_DROPOUT), (), inputs


def t5():
    config = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = hugging_face("T5ForConditionalGeneration", **config, dropout_rate=0.0, decoder_start_token_id=0)
    return model, (tokens(),), {"attention_mask": padding_mask(), "labels": tokens(4)}


def whisper():
    config = {"vocab_size": 40, "num_mel_bins": 8, "d_model": 16, "max_source_positions": 8, "pad_token_id": 0}
    config |= {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    for part in ("encoder", "decoder"):
        config |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 24}
    return hugging_face("WhisperForConditionalGeneration", **config), (torch.randn(2, 8, 16),), {"labels": tokens(4)}


def llama():
    model = hugging_face("LlamaForCausalLM", **TEXT | {"num_attention_heads": 4}, num_key_value_heads=2)
    return model, (ids := tokens(),), {"labels": ids}


def unet():
    return UNet(), (images(8), torch.rand(2)), {}


ARCHITECTURES = [resnet, mobilenet, convnext, vit, swin, bert, t5, whisper, llama, unet]


def stirred(model):
    """Fresh weights are mostly zeros, ones and tiny numbers, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    return model


def clear_of_kinks(make):
    """The first draw in which no ReLU's input is within rounding of a kink, where either side's gradient is right."""
    while True:
        model, args, kwargs = make()
        trial, distances = copy.deepcopy(stirred(model)), [1.0]
        for layer in trial.modules():
            if isinstance(layer, (nn.ReLU, nn.ReLU6)):
                layer.register_forward_pre_hook(
                    lambda _, xs, found=distances: found.append(((xs[0] - 3).abs() - 3).abs().min())
                )
        for mode in (True, False):
            trial.train(mode)(*args, **kwargs)
        if min(distances) > 5e-5:
            return model, args, kwargs


def check_same(ours, theirs, args=(), kwargs=None, tolerance=1e-4):
    """The outputs with their structure, every gradient, and the buffers afterwards."""
    ours.zero_grad()
    theirs.zero_grad()
    structure, found = objects.flatten(ours(*copy.deepcopy(args), **(kwargs or {})))
    wanted_structure, wanted = objects.flatten(theirs(*copy.deepcopy(args), **(kwargs or {})))
    assert structure == wanted_structure
    our_loss = their_loss = 0
    for number, (x, y) in enumerate(zip(found, wanted, strict=True)):
        if isinstance(y, torch.Tensor):
            assert_close(x, y, tolerance, f"output {number}")
            assert (x.requires_grad, x.dtype.name) == (y.requires_grad, str(y.dtype)[6:]), f"output {number}"
            if y.requires_grad:
                weights = torch.randn(y.shape)
                our_loss, their_loss = our_loss + (x * gl.tensor(weights)).sum(), their_loss + (y * weights).sum()
    if isinstance(their_loss, torch.Tensor):
        our_loss.backward()
        their_loss.backward()
    gradients = {name: x.grad for name, x in theirs.named_parameters() if x.grad is not None}
    # A gradient that is zero in theory, as of a bias before a norm, is only rounding: it is held to the others' scale.
    floor = 1e-2 * max((x.abs().max().item() for x in gradients.values()), default=0)
    for name, x in ours.named_parameters():
        if (y := gradients.get(name)) is None:
            assert x.grad is None or not x.grad.any().item(), name
        else:
            assert abs(x.grad.numpy() - y.numpy()).max() <= tolerance * max(y.abs().max().item(), floor), name
    for (name, x), (their_name, y) in zip(ours.named_buffers(), theirs.named_buffers(), strict=True):
        assert name == their_name
        assert_close(x, y, tolerance, name)
