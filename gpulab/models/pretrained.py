"""`from_pretrained`: a checkpoint's configuration, weights and tokenizer as a model."""

from __future__ import annotations

import os
import re

import numpy as np

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.models import families
from gpulab.models.files import Checkpoint, Weights
from gpulab.models.language_model import LanguageModel
from gpulab.models.tokenizer import Tokenizer
from gpulab.models.vocabulary import has_vocabulary
from gpulab.nn.module import Parameter
from gpulab.ops.creation import empty_like, tensor
from gpulab.ops.random import fork_rng
from gpulab.runtime import device as runtime
from gpulab.runtime.stream import Trace

_PREFIX = re.compile(r"^(model|transformer)\.")
_DERIVED = re.compile(r".*(rotary_emb\.inv_freq|\.attn\.(masked_)?bias)")  # tables that older files carry along


def from_pretrained(
    name_or_folder: str | os.PathLike[str], dtype: DType = dtypes.float32, revision: str | None = None
) -> LanguageModel:
    """A Llama, Mistral, Qwen2, Qwen3 or GPT-2 checkpoint in safetensors, from a folder or by its hub name.

    The model is in evaluation mode, with weights of `dtype` whatever the files hold, and has the checkpoint's
    `tokenizer` if there is one. A setting that is not implemented raises NotImplementedError, which names it;
    `gl.from_torch` takes those models.
    """
    if dtype not in (dtypes.float32, dtypes.float16, dtypes.bfloat16):
        raise TypeError(f"from_pretrained: dtype must be gl.float32, gl.float16 or gl.bfloat16, got {dtype!r}")
    checkpoint, stream = Checkpoint(name_or_folder, revision), runtime.current().stream
    checkpoint.need("config.json")
    config = checkpoint.settings("config.json")
    with stream.tracing(Trace()), fork_rng():  # the random start is recorded and dropped, so it never runs
        model, family = families.build(config)
        model.to(dtype)
    _load(model, family, Weights(checkpoint))
    stops = checkpoint.settings("generation_config.json").get("eos_token_id", config.get("eos_token_id"))
    model.stop_tokens = () if stops is None else tuple(np.atleast_1d(stops).tolist())
    model.tokenizer = Tokenizer(checkpoint) if has_vocabulary(checkpoint) else None
    return model.eval()


def _load(model: LanguageModel, family: families.Family, weights: Weights) -> None:
    stored = {_PREFIX.sub("", name): name for name in weights.names if not _DERIVED.fullmatch(name)}
    (embed,), (head,) = (_sources(family, f"{layer}.weight") for layer in ("embed", "head"))
    if model.head.weight is model.embed.weight and head in stored:
        if embed in stored and not np.array_equal(weights.read(stored[embed]), weights.read(stored[head])):
            model.head.weight = Parameter(empty_like(model.embed.weight))  # they were trained apart after all
        else:
            stored.setdefault(embed, stored.pop(head))

    plan = {name: _sources(family, name) for name, _ in model.named_parameters()}
    wanted = {source for sources in plan.values() for source in sources}
    for problem, names in (("lacks", wanted - stored.keys()), ("has no use for", stored.keys() - wanted)):
        if names:
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            raise ValueError(f"from_pretrained: the checkpoint {problem} {', '.join(sorted(names)[:4])}{more}")

    for name, parameter in model.named_parameters():
        transposed = family.transposed and name.startswith("blocks.")
        shapes = [weights.shape(stored[source])[:: -1 if transposed else 1] for source in plan[name]]
        if {shape[1:] for shape in shapes} != {parameter.shape[1:]} or sum(s[0] for s in shapes) != len(parameter):
            raise ValueError(
                f"from_pretrained: {', '.join(plan[name])} has shape {' + '.join(map(str, shapes))}, "
                f"but config.json describes {parameter.shape}"
            )
        values = tensor(np.concatenate([weights.read(stored[source]) for source in plan[name]]))
        parameter.detach().copy_(values.t() if transposed else values)
        del values
        runtime.current().stream.flush()  # or the whole model would wait in host memory


def _sources(family: families.Family, parameter: str) -> list[str]:
    layer, _, kind = parameter.rpartition(".")
    number = "".join(re.findall(r"\d+", layer))
    return [f"{source.replace('#', number)}.{kind}" for source in family.sources[re.sub(r"\d+", "#", layer)]]
