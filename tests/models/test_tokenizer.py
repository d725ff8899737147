"""Tokenizer files of each layout, against what transformers makes of them."""

import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from gpulab.models.files import Checkpoint
from gpulab.models.tokenizer import Tokenizer
from gpulab.models.vocabulary import has_vocabulary

MERGES = [("Ġ", "a"), ("a", "b"), ("1", "2"), ("Ċ", "Ċ"), ("#", "#"), ("'", "S"), (".", "Ċ")]
BYTES = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES), "<|endoftext|>"]
VOCABULARY = {token: i for i, token in enumerate(BYTES)}
PARTS = {"vocab.json": VOCABULARY, "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in MERGES)}
CHAT = [
    {"role": "user", "content": "a <b> & 'ö'"},
    {"role": "assistant", "content": "ab", "reasoning": "hm", "call": {"z": "<ö>", "a": [1, None]}},
]
TOOLS = [{"name": "größe", "about": "a < b"}]


def sentencepiece(**flags):
    """As OpenLLaMA's: a normaliser adds the first space, and it changes the special tokens too."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "a", "b", "▁a", "ab"]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True)
    backend = Backend(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_tokens([AddedToken(piece, **flags) for piece in pieces[:3]])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def write(folder, kind, files, **options):
    for name, contents in ({"config.json": {"model_type": kind}} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = contents if isinstance(contents, str) else json.dumps(contents, ensure_ascii=False)
        (folder / name).write_text(text, **{"encoding": "utf-8"} | options)
    assert has_vocabulary(Checkpoint(folder))
    return Tokenizer(Checkpoint(folder))


def llama(config=None, **flags):
    config = {"tokenizer_class": "LlamaTokenizer"} | (config or {})
    return "llama", {"tokenizer.json": sentencepiece(**flags), "tokenizer_config.json": config}


LAYOUTS = {
    "gpt2's parts": ("gpt2", PARTS),
    "parts with older files": (
        "gpt2",
        PARTS
        | {
            "tokenizer_config.json": {"add_prefix_space": True, "add_bos_token": True, "eos_token": "b"},
            "special_tokens_map.json": {"bos_token": {"content": "<s>", "rstrip": True}, "eos_token": "</s>"},
            "added_tokens.json": {"</s>": len(BYTES) + 1, "<x>": len(BYTES), "<s>": len(BYTES) + 2},
        },
    ),
    "qwen2's parts": (
        "qwen2",
        PARTS
        | {
            "tokenizer_config.json": {
                "added_tokens_decoder": {
                    len(BYTES) - 1 + i: {"content": text, "special": text != "<x>", "normalized": False}
                    for i, text in enumerate(["<|endoftext|>", "<s>", "<x>", "</s>"])
                },
                "eos_token": "</s>",
                "additional_special_tokens": ["<s>"],
            }
        },
    ),
    "normalised special tokens": llama(special=True, normalized=True),
    "special tokens not marked": llama(special=False, normalized=True),
    "legacy spaces": llama({"legacy": True}, special=True, normalized=False),
    "no first space": llama({"add_prefix_space": False}, special=True, normalized=False),
}
WORDS = ["a", "b", " ", "\n", "12", "é", "e\u0301", "🙂", "##", "'S", ".", "<s>", "</s>", "<x>", "<|endoftext|>"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_and_text(layout, tmp_path):
    kind, files = LAYOUTS[layout]
    files = files | {"chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}a{{ pad_token }}"}
    ours = write(tmp_path / "untidy", kind, files, encoding="utf-8-sig", newline="\r\n")
    write(tmp_path / "clean", kind, files)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "clean")

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join))
    def check(text):
        tokens, chat = theirs.encode(text), [{"role": "user", "content": text}]
        assert ours.encode(text) == tokens
        assert ours.encode(chat) == theirs.apply_chat_template(chat, return_dict=False)
        for skip in (True, False):
            assert ours.decode(tokens, skip) == theirs.decode(tokens, skip_special_tokens=skip)

    check()


def test_no_special_token_leaks_from_a_tokenizer_of_no_known_class(tmp_path):
    tokenizer = write(tmp_path, *llama({"tokenizer_class": "PreTrainedTokenizerFast"}, special=True, normalized=True))
    tokens = tokenizer.encode("a ab")
    assert tokens[0] == 1 and tokenizer.decode([*tokens, 2]) == "".join(tokenizer.pieces([*tokens, 2])) == "a ab"


def configured(template):
    return {"tokenizer_config.json": {"chat_template": template}}


@pytest.mark.parametrize(
    "files",
    [
        configured("{{ messages | tojson }} {{ tools | tojson(indent=2) }} {{ '<' + messages[0] | tojson }}"),
        configured("{{ messages[1].call | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}"),
        configured("config") | {"chat_template.jinja": "file\n  {% if true %}\nö\n{% endif %}\n"},
        configured([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]),
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"},
        configured(
            "{% for m in messages %}{% set x = 1 %}\n {%- generation -%} {{ m.content }}{% set x = 2 %}{{ loop.index }}"
            "{% endgeneration %}\n{{ x }}{{ m.thinking }}{% if loop.last %}{% break %}{% endif %}{% endfor %}"
        ),
        configured("{{ documents is none }} {{ style }} {{ add_generation_prompt }} {{ strftime_now('%Y') | length }}"),
        configured("{{ bos_token }} {{ sep_token }} {{ unk_token }} {{ cls_token is defined }}")
        | {"special_tokens_map.json": {"bos_token": {"content": "<s>"}, "sep_token": "<sep>"}},
        {
            "tokenizer_config.json": {"bos_token": None, "extra_special_tokens": {"image_token": "<image>"}},
            "chat_template.jinja": "{{ bos_token is defined }} {{ image_token }}",
        },
    ],
)
def test_chat_prompts(files, tmp_path):
    ours, theirs = write(tmp_path, "gpt2", PARTS | files), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for variables in ({}, {"tools": TOOLS, "style": "terse"}):
        expected = theirs.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True, **variables)
        assert ours.chat(CHAT, **variables) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no chat template"),
        (configured("{{ raise_exception('roles must alternate') }}"), "chat: roles must alternate"),
        (configured("{% nonsense %}"), "template fails: .*nonsense"),
        (configured("{{ messages.append(1) }}"), "template fails: .*unsafe"),
        (configured("a") | {"merges.txt": "one\n"}, "tokenizer of .* cannot be read"),
    ],
)
def test_faults_in_the_files_are_explained(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write(tmp_path, "gpt2", PARTS | files).encode(CHAT)
