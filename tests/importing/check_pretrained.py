"""Real models from the hub against PyTorch: `make test-pretrained`. It downloads about 650 MB."""

import numpy as np
import pytest
import timm
import torch
import transformers
from sklearn.datasets import load_sample_image

import gpulab as gl

SENTENCES = ["A shader runs on the graphics card.", "Cats sleep."]


def photograph():
    pixels = torch.tensor(load_sample_image("china.jpg")[:224, 200:424].copy())
    return pixels.permute(2, 0, 1)[None] / 127.5 - 1


def resnet():
    return timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True), photograph()


def vit():
    return transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), photograph()


def minilm(name="sentence-transformers/all-MiniLM-L6-v2"):
    batch = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name), batch


def whisper(name="openai/whisper-tiny"):
    processor, seconds = transformers.AutoProcessor.from_pretrained(name), np.arange(32000) / 16000
    batch = processor(np.sin(2000 * seconds**2), sampling_rate=16000, return_tensors="pt")
    batch["decoder_input_ids"] = processor.tokenizer(SENTENCES[0], return_tensors="pt").input_ids
    return transformers.WhisperForConditionalGeneration.from_pretrained(name), batch


@pytest.mark.parametrize("load", [resnet, vit, minilm, whisper])
def test_every_layers_output_and_gradient(load):
    theirs, batch = load()
    ours = gl.from_torch(theirs.eval(), batch)
    found = gl.compare(ours, theirs, batch, tolerance=1e-3)
    print(f"{load.__name__}: {found.verdict()}")
    assert found.first is None and not found.unpaired, found

    with torch.no_grad(), gl.no_grad():  # without hooks, which keep some patterns from fusing
        is_image = isinstance(batch, torch.Tensor)
        actual, expected = ours(batch)[0].numpy(), (theirs(batch) if is_image else theirs(**batch))[0].numpy()
    error = abs(actual - expected).max() / abs(expected).max()
    print(f"{load.__name__}: the output differs by {error:.1e} of its largest value")
    assert error < 1e-3
