"""A checkpoint's tokenizer files, put together as transformers puts them together."""

from __future__ import annotations

import json
from typing import Any

from gpulab.models.files import Checkpoint, optional

_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "gpt2": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "qwen2": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
    "llama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
}
# Where Qwen2 splits text before merging, which only a tokenizer.json records.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def has_vocabulary(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.find("tokenizer.json") or (checkpoint.find("vocab.json") and checkpoint.find("merges.txt")))


class Vocabulary:
    """Reads the files at once. Only `backend` needs the package `tokenizers`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.settings = settings = checkpoint.settings("tokenizer_config.json")
        kind = settings.get("tokenizer_class") or checkpoint.settings("config.json").get("model_type", "")
        self.kind = kind.lower().removesuffix("fast").removesuffix("tokenizer")
        self._whole = checkpoint.text("tokenizer.json")
        self._parts = None if self._whole else (checkpoint.settings("vocab.json"), checkpoint.text("merges.txt") or "")

        self._added = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
        if "added_tokens_decoder" not in settings:  # which has taken the place of these two files
            settings |= checkpoint.settings("special_tokens_map.json")
            if self._parts:
                self._added = {i: {"content": text} for text, i in checkpoint.settings("added_tokens.json").items()}
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        named = _DEFAULT_TOKENS.get(self.kind, {}) | settings | (extra if isinstance(extra, dict) else {})
        named = {name: x for name, x in named.items() if name.endswith("_token") and isinstance(x, (str, dict))}
        self._special = [_as_entry(x) for x in (*named.values(), *(extra if isinstance(extra, list) else ()))]
        self.named_tokens: dict[str, str] = {name: _as_entry(token)["content"] for name, token in named.items()}

    def backend(self) -> Any:
        tokenizers = optional("tokenizers")
        try:
            backend = self._from_parts(*self._parts) if self._parts else self._from_whole(json.loads(self._whole or ""))
        except Exception as error:  # tokenizers raises no narrower kind
            raise ValueError(f"the tokenizer of {self.name} cannot be read: {error}") from None
        backend.no_truncation()
        backend.no_padding()

        special = {token["content"] for token in self._special}
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        for token in [*(self._added[number] for number in sorted(self._added)), *self._special]:
            if (text := token["content"]) not in known:
                known.add(text)
                flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
                backend.add_tokens(
                    [tokenizers.AddedToken(text, **flags | ({"special": True} if text in special else {}))]
                )
        if self._parts:
            before, after = (self._wrapping(f"{end}_token") for end in ("bos", "eos"))
            numbers = [(text, backend.token_to_id(text)) for text in before + after]
            template = tokenizers.processors.TemplateProcessing([*before, "$A", *after], special_tokens=numbers)
            backend.post_processor = template
        return backend

    def special_ids(self, backend: Any) -> set[int]:
        """What decoding skips. The backend's own test misses tokens that its normaliser changes."""
        named = {token["content"] for token in self._special}
        added = backend.get_added_tokens_decoder().items()
        return {number for number, token in added if token.special or token.content in named}

    def _wrapping(self, name: str) -> list[str]:
        return [self.named_tokens[name]] if self.settings.get(f"add_{name}") and name in self.named_tokens else []

    def _from_whole(self, description: dict[str, Any]) -> Any:
        if self.kind == "llama" and description["model"].get("byte_fallback"):
            # Older files put a space after every special token. The settings say whether the model expects that.
            scheme = "always" if self.settings.get("legacy") else "first"
            if self.settings.get("add_prefix_space") is False:
                scheme, steps = "never", description["decoder"].get("decoders", [])
                steps[:] = [step for step in steps if step["type"] != "Strip"]
            spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            description |= {"normalizer": None, "pre_tokenizer": spaces}
        return optional("tokenizers").Tokenizer.from_str(json.dumps(description))

    def _from_parts(self, vocabulary: dict[str, int], merges: str) -> Any:
        tokenizers = optional("tokenizers")
        splitters, prefix = tokenizers.pre_tokenizers, bool(self.settings.get("add_prefix_space"))
        pairs = [tuple(line.split(" ")) for line in merges.split("\n") if line and not line.startswith("#version")]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs))
        backend.pre_tokenizer, backend.decoder = splitters.ByteLevel(prefix), tokenizers.decoders.ByteLevel()
        if self.kind == "qwen2":
            words = splitters.Split(tokenizers.Regex(_QWEN2_WORDS), "isolated")
            backend.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(prefix, use_regex=False)])
            backend.normalizer = tokenizers.normalizers.NFC()
        return backend


def _as_entry(token: str | dict[str, Any]) -> dict[str, Any]:
    return {"content": token} if isinstance(token, str) else token
