"""Checkpoints with random weights, written by transformers, against what transformers makes of them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import gpulab as gl
import gpulab.nn.functional as F
from tests.helpers import assert_close, weaker_device

TOKENS = np.random.default_rng(0).integers(3, 256, (2, 21))
SIZES = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
GPT2 = {"vocab_size": 260, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "eos_token_id": 2}
GPT2 |= {"bos_token_id": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
LLAMA3 |= {"original_max_position_embeddings": 32}


def write(folder, kind, settings, dtype=torch.float32, shard="1GB"):
    """Saves a checkpoint, and returns transformers' model of the saved values in float32."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for parameter in model.parameters():
        parameter.data = (torch.randn_like(parameter) * 0.3).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    return model.eval()


def edit(file, **changes):
    text = json.dumps(json.loads(file.read_bytes()) | changes, indent=1, ensure_ascii=False)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("modèle")
    return folder, write(folder, "llama", SIZES | {"tie_word_embeddings": True})


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "copy")


@pytest.mark.parametrize(
    ("kind", "settings", "dtype", "shard"),
    [
        ("llama", SIZES | {"rope_parameters": LLAMA3}, torch.bfloat16, "20KB"),
        (
            "llama",
            SIZES | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
            torch.float16,
            "1GB",
        ),
        ("qwen2", SIZES | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, torch.float32, "1GB"),
        ("mistral", SIZES | {"sliding_window": None, "head_dim": 8}, torch.float32, "1GB"),
        ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True}, torch.float32, "20KB"),
    ],
    ids=["llama3", "biased", "qwen2", "mistral", "gpt2"],
)
@pytest.mark.filterwarnings("error:from_pretrained")
@gl.no_grad()
def test_logits(tmp_path, kind, settings, dtype, shard):
    reference = write(tmp_path, kind, settings, dtype, shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "20KB")
    model = gl.models.from_pretrained(tmp_path)
    assert_close(model(TOKENS), reference(torch.tensor(TOKENS)).logits, 1e-4)
    assert (model.head.weight is model.embed.weight) == reference.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen3", {"head_dim": 8, "use_sliding_window": True, "max_window_layers": 1}), ("mistral", {})],
)
@pytest.mark.filterwarnings("error:from_pretrained")
def test_a_sliding_window_in_logits_and_in_generation(tmp_path, kind, settings):
    reference = write(tmp_path, kind, SIZES | settings | {"sliding_window": 5})
    model = gl.models.from_pretrained(tmp_path)
    assert_close(model(TOKENS), reference(torch.tensor(TOKENS)).logits, 1e-4)
    expected = reference.generate(torch.tensor(TOKENS[:1, :9]), max_new_tokens=12, do_sample=False, pad_token_id=2)
    assert model.generate(TOKENS[:1, :9], max_new_tokens=12).tolist() == expected.tolist()


def test_gpt2_generates_with_an_embedding_larger_than_a_binding(tmp_path):
    reference = write(tmp_path, "gpt2", GPT2)
    expected = reference.generate(torch.tensor(TOKENS[:1, :9]), max_new_tokens=12, do_sample=False, pad_token_id=2)
    with weaker_device(binding_bytes=24 << 10):
        model = gl.models.from_pretrained(tmp_path)
        assert model.embed.weight.nbytes > gl.device_info().binding_bytes
        assert model.generate(TOKENS[:1, :9], max_new_tokens=12).tolist() == expected.tolist()


def test_gradients_of_a_tied_model(saved):
    model, reference = gl.models.from_pretrained(saved[0]), saved[1]
    F.cross_entropy(model(TOKENS).flatten(0, 1), gl.tensor(TOKENS.ravel())).backward()
    tokens = torch.tensor(TOKENS)
    torch.nn.functional.cross_entropy(reference(tokens).logits.flatten(0, 1), tokens.flatten()).backward()
    assert_close(model.embed.weight.grad, reference.lm_head.weight.grad, 1e-4)
    assert_close(model.blocks[0].mlp_norm.weight.grad, reference.model.layers[0].post_attention_layernorm.weight.grad)


def test_loading_in_half_precision_draws_no_random_numbers(saved):
    before = gl.get_rng_state()
    model = gl.models.from_pretrained(saved[0], gl.float16)
    assert gl.get_rng_state() == before and {p.dtype for p in model.parameters()} == {gl.float16}
    assert np.array_equal(model.head.weight.numpy(), saved[1].lm_head.weight.detach().half().numpy())


def test_a_head_that_differs_from_its_embedding_is_not_tied(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": torch.ones(260, 32)}, folder / "model.safetensors")
    model = gl.models.from_pretrained(folder)
    assert (model.head.weight.numpy() == 1).all() and model.head.weight is not model.embed.weight


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "rope_type='yarn'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic"}}, "rope_type='dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types="),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures="),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(NotImplementedError, match=f"{message}.*gl.from_torch"):
        gl.models.from_pretrained(folder)


def test_an_unknown_setting_is_named(folder):
    edit(folder / "config.json", température=3)
    with pytest.warns(UserWarning, match="température"):
        gl.models.from_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit(folder / "config.json", num_hidden_layers=3), "lacks layers.2"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=1), "layers.1"),
        (lambda folder: edit(folder / "config.json", intermediate_size=8), r"gate_proj.weight has shape \(48, 32\)"),
        (lambda folder: edit(folder / "config.json", hidden_size=None), "does not give hidden_size"),
        (lambda folder: (folder / "config.json").write_text("{"), "not JSON"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_broken_checkpoint_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=f"from_pretrained: .*{message}"):
        gl.models.from_pretrained(folder)


def test_text_and_chat(saved, folder):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "|"}))
    model = gl.models.from_pretrained(folder)
    tokenizer, chat = model.tokenizer, [{"role": "user", "content": "{{é}}"}]

    assert list(tokenizer.pieces(tokenizer.encode("aé🙂"))) == ["a", "é", "🙂"]
    assert tokenizer.chat(chat) == "user:{{é}}|"
    expected = saved[1].generate(torch.tensor([tokenizer.encode("café")]), max_new_tokens=20, do_sample=False)[0]
    assert model.generate("café", 20) == "café" + "".join(model.stream("café", 20)) == tokenizer.decode(expected)
    assert model.generate("user:{{é}}|", 8) == "user:{{é}}" + model.generate(chat, 8)

    stop = model.generate(tokenizer.encode("café"), 1, stop_tokens=()).tolist()[-1]
    alone = [model.generate(text, 6, stop_tokens={stop}) for text in ("café", "tea")]
    assert model.generate(["café", "tea"], 6, stop_tokens=[stop]) == alone and alone[0] == "café" + tokenizer.decode(
        stop
    )
    with pytest.raises(TypeError, match="stop_tokens are whole numbers"):
        model.generate("tea", stop_tokens=["."])
