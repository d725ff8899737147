"""Real checkpoints from the hub against transformers: `make test-pretrained`. It downloads about 800 MB."""

import numpy as np
import pytest
import torch
import transformers

import gpulab as gl
import gpulab.nn.functional as F

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "A graphics card is fast at matrix products because"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_logits_and_greedy_tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = reference.generate(**prompt, max_new_tokens=24, do_sample=False)
        logits = reference(tokens).logits.numpy()
    del reference

    model = gl.models.from_pretrained(name)
    assert model.tokenizer.encode(PROMPT) == prompt.input_ids[0].tolist()
    with gl.no_grad():
        error = distance(model(tokens).numpy(), logits)
    print(f"{name}: the logits differ by {error:.1e} of their norm")
    assert error < 1e-3
    assert model.generate(prompt.input_ids, max_new_tokens=24, temperature=0).tolist() == tokens.tolist()
    assert PROMPT + "".join(model.stream(PROMPT, 4)) == tokenizer.decode(tokens[0, :-20])


def test_chat_in_half_precision():
    model, tokenizer = (
        gl.models.from_pretrained(SMOLLM2, gl.float16),
        transformers.AutoTokenizer.from_pretrained(SMOLLM2),
    )
    assert model.tokenizer.chat(CHAT) == tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert "Paris" in model.generate(CHAT, 10)


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_fine_tuning_lowers_the_loss(name):
    model = gl.models.from_pretrained(name)
    tokens = gl.tensor(model.tokenizer.encode("The lab's cat is called Kompute, and she sleeps on a warm shader."))
    optimizer, losses = gl.optim.SGD(model.parameters(), 2e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens[:-1]), tokens[1:])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"{name}: the loss goes {' -> '.join(f'{loss:.2f}' for loss in losses)}")
    assert losses[0] > losses[1] > losses[2]
