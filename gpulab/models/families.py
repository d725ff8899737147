"""How each family's `config.json` and tensor names, as transformers writes them, map to our models."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from gpulab import nn
from gpulab.models.gpt2 import GPT2
from gpulab.models.language_model import LanguageModel
from gpulab.models.llama import Llama
from gpulab.ops.rope import frequencies_of

# Settings that do not change the logits: provenance, training, generation, and heads for other tasks.
_DESCRIPTIVE = re.compile(
    r"_.*|.*_token_id|.*_version|summary_.*|output_.*|(torch_)?dtype|use_cache|return_dict|initializer_range|n_ctx"
    r"|pretraining_tp|id2label|label2id|task_specific_params|is_llama_config|transformers\.js_config"
    r"|gradient_checkpointing|reorder_and_upcast_attn|use_mrope"
)
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), lambda: nn.GELU("tanh"))
_IMPORT_IT = "Load the model with transformers instead, and pass it to gl.from_torch"
_REQUIRED: Any = object()


class Settings:
    """A configuration that notices which of its entries nobody has looked at."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries, self.unread = entries, set(entries)

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(name)
        value = self.entries.get(name)
        if value is None and default is _REQUIRED:
            raise ValueError(f"from_pretrained: config.json does not give {name}")
        return default if value is None else value

    def one_of(self, name: str, implemented: Collection[Any]) -> Any:
        """An entry whose default is the first of the values that we implement."""
        value = self.get(name, next(iter(implemented)))
        if value not in list(implemented):
            choices = " or ".join(map(repr, implemented))
            raise NotImplementedError(
                f"from_pretrained: {name}={value!r} is not implemented, only {choices}. {_IMPORT_IT}"
            )
        return value


class Family(NamedTuple):
    build: Callable[[Settings], LanguageModel]
    sources: dict[str, list[str]]  # for each of our layers, theirs whose rows it holds; # is a block's number
    transposed: bool = False  # whether the blocks' matrices are stored as [inputs, outputs]


def build(config: dict[str, Any]) -> tuple[LanguageModel, Family]:
    """The model that a configuration describes, with new weights."""
    settings = Settings(config)
    settings.get("model_type")
    family = FAMILIES[settings.one_of("model_type", FAMILIES)]
    for name in ("quantization_config", "auto_map"):
        settings.one_of(name, [None])
    for name in ("add_cross_attention", "is_encoder_decoder"):
        settings.one_of(name, [False])
    for architecture in settings.get("architectures", []):
        if not architecture.endswith(("ForCausalLM", "LMHeadModel", "GPT2Model")):
            raise NotImplementedError(
                f"from_pretrained: architectures={architecture!r} is not a causal language model. {_IMPORT_IT}"
            )
    model = family.build(settings)
    if unknown := sorted(name for name in settings.unread if config[name] and not _DESCRIPTIVE.fullmatch(name)):
        kind = config["model_type"]
        warnings.warn(f"from_pretrained: {', '.join(unknown)} in config.json means nothing to {kind}", stacklevel=3)
    return model, family


def _llama(settings: Settings) -> Llama:
    get, kind = settings.get, settings.get("model_type")
    settings.one_of("hidden_act", ["silu", "swish"])
    settings.one_of("rope_interleaved", [False])
    width, heads, layers = get("hidden_size"), get("num_attention_heads"), get("num_hidden_layers")
    max_tokens = get("max_position_embeddings", 2048)
    head_dim = get("head_dim", 128 if kind == "qwen3" else width // heads)
    bias = get("attention_bias", False)
    return Llama(
        get("vocab_size"),
        width,
        layers,
        heads,
        get("num_key_value_heads", heads),
        get("intermediate_size"),
        max_tokens,
        get("rms_norm_eps", 1e-6),
        get("tie_word_embeddings", False),
        get("mlp_bias", False),
        window=_windows(settings, layers),
        qk_norm=kind == "qwen3",
        head_dim=head_dim,
        bias=bias or kind == "qwen2",
        out_bias=bias,
        dropout=get("attention_dropout", 0.0),
        **_rope(settings, head_dim),
    )


def _windows(settings: Settings, layers: int) -> list[int | None]:
    """Mistral slides in every block. Qwen does if told to, in those that it lists or from `max_window_layers` on."""
    get, kind = settings.get, settings.get("model_type")
    window = get("sliding_window", None if "sliding_window" in settings.entries else 4096)
    is_qwen = kind.startswith("qwen")
    if not (get("use_sliding_window", False) if is_qwen else kind == "mistral"):
        window = None
    first = get("max_window_layers", 28) if is_qwen else 0
    kinds = get("layer_types", ["full_attention" if index < first else "sliding_attention" for index in range(layers)])
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"from_pretrained: layer_types={kinds!r} is not implemented. {_IMPORT_IT}")
    return [window if each == "sliding_attention" else None for each in kinds]


def _rope(settings: Settings, dim: int) -> dict[str, Any]:
    """SelfAttention's options. Older files spread these settings over several entries."""
    older = {name: settings.get(name, None) for name in ("rope_theta", "partial_rotary_factor")}
    entries = older | settings.get("rope_parameters", {}) | settings.get("rope_scaling", {})
    rope = Settings({"rope_type": entries.get("type")} | entries)
    rope.one_of("partial_rotary_factor", [1.0])
    base, kind = float(rope.get("rope_theta", 10000.0)), rope.one_of("rope_type", ["default", "linear", "llama3"])
    if kind == "default":
        return {"rope_base": base}
    plain = np.array(frequencies_of("from_pretrained", dim, base))
    kept = 0.0  # the share of each frequency that is not slowed
    if kind == "llama3":  # waves that turn often within the original length stay as they were
        turns = rope.get("original_max_position_embeddings") * plain / (2 * np.pi)
        low, high = rope.get("low_freq_factor"), rope.get("high_freq_factor")
        kept = np.clip((turns - low) / (high - low), 0, 1)
    return {"rope_base": base, "rope_frequencies": (plain * (kept + (1 - kept) / rope.get("factor"))).tolist()}


def _gpt2(settings: Settings) -> GPT2:
    get = settings.get
    model = GPT2(
        get("vocab_size", 50257),
        get("n_embd"),
        get("n_layer"),
        get("n_head"),
        get("n_inner", None),
        get("n_positions", 1024),
        get("layer_norm_epsilon", 1e-5),
        get("tie_word_embeddings", True),
        _ACTIVATIONS[settings.one_of("activation_function", dict.fromkeys(["gelu_new", *_ACTIVATIONS]))],
        get("resid_pdrop", 0.1),
        get("embd_pdrop", 0.1),
        get("attn_pdrop", 0.1),
    )
    for number, block in enumerate(model.blocks, 1):
        scale = block.mixer.head_dim**-0.5 if get("scale_attn_weights", True) else 1.0
        block.mixer.scale = scale / number if get("scale_attn_by_inverse_layer_idx", False) else scale
    return model


_LLAMA = Family(
    _llama,
    {
        "embed": ["embed_tokens"],
        "blocks.#.mixer_norm": ["layers.#.input_layernorm"],
        "blocks.#.mixer.qkv": [f"layers.#.self_attn.{part}_proj" for part in "qkv"],
        **{f"blocks.#.mixer.qkv.{part}_norm": [f"layers.#.self_attn.{part}_norm"] for part in "qk"},
        "blocks.#.mixer.out": ["layers.#.self_attn.o_proj"],
        "blocks.#.mlp_norm": ["layers.#.post_attention_layernorm"],
        **{f"blocks.#.mlp.{part}": [f"layers.#.mlp.{part}_proj"] for part in ("gate", "up", "down")},
        "norm": ["norm"],
        "head": ["lm_head"],
    },
)
_GPT2 = Family(
    _gpt2,
    {
        "embed": ["wte"],
        "positions": ["wpe"],
        "blocks.#.mixer_norm": ["h.#.ln_1"],
        "blocks.#.mixer.qkv": ["h.#.attn.c_attn"],
        "blocks.#.mixer.out": ["h.#.attn.c_proj"],
        "blocks.#.mlp_norm": ["h.#.ln_2"],
        "blocks.#.mlp.up": ["h.#.mlp.c_fc"],
        "blocks.#.mlp.down": ["h.#.mlp.c_proj"],
        "norm": ["ln_f"],
        "head": ["lm_head"],
    },
    transposed=True,
)
FAMILIES = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA) | {"gpt2": _GPT2}
