"""`generate` and `stream`: prompts in, as text or tokens, and their continuations out."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from gpulab.arithmetic import power_of_two_above
from gpulab.graph import mode
from gpulab.models.decoding import CachedDecoder, Decoder, WindowDecoder
from gpulab.models.sampling import sampling_settings
from gpulab.nn.module import Module
from gpulab.ops.creation import tensor
from gpulab.runtime import device as runtime

_SMALLEST_CACHE = 256  # tokens


class _Prompts(NamedTuple):
    rows: list[np.ndarray]
    kind: str  # tokens, text or chat
    batched: bool


def generate(
    model: Module,
    prompt: Any,
    max_new_tokens: int = 50,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: Sequence[int] | None = None,
    context: int | None = None,
) -> Any:
    """The prompt followed by up to `max_new_tokens` new tokens: greedy at temperature 0, and otherwise as in `sample`.

    Tokens give an int32 tensor, and text gives text. Chat messages, `[{"role": "user", "content": ...}]`, give the
    reply alone. Several prompts run as one batch; texts, or rows of unequal length, come back as a list.

    A row of tokens ends with any of `stop_tokens`, by default the checkpoint's, and repeats it until all have ended.
    A network of your own has no cache, so give it `context`: each step then reads that many of the latest tokens.
    """
    prompts = _read_prompts(model, prompt)
    steps = list(_new_tokens(model, prompts, max_new_tokens, temperature, top_k, top_p, stop_tokens, context))
    new = np.array(steps, np.int32).reshape(len(steps), len(prompts.rows)).T
    results: list[Any] = [np.concatenate(parts) for parts in zip(prompts.rows, new, strict=True)]
    if prompts.kind != "tokens":
        stopped = np.isin(new, _stop_tokens(model, stop_tokens))
        repeats = np.maximum(stopped.sum(1) - 1, 0)  # of a stop token, while other rows went on
        rows = new if prompts.kind == "chat" else results
        results = [model.tokenizer.decode(row[: len(row) - extra]) for row, extra in zip(rows, repeats, strict=True)]
    elif prompts.batched and len({len(row) for row in results}) == 1:
        return tensor(np.stack(results))
    else:
        results = [tensor(row) for row in results]
    return results if prompts.batched else results[0]


def stream(
    model: Module,
    prompt: Any,
    max_new_tokens: int = 50,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: Sequence[int] | None = None,
    context: int | None = None,
) -> Iterator[Any]:
    """`generate`, piece by piece as it is made: text for text or a chat, and otherwise a token, or a list for a batch.

    The model stays in evaluation mode until the iterator ends or is dropped.
    """
    prompts = _read_prompts(model, prompt)
    steps = _new_tokens(model, prompts, max_new_tokens, temperature, top_k, top_p, stop_tokens, context)
    if prompts.kind == "tokens":
        return (tokens.tolist() if prompts.batched else tokens.item() for tokens in steps)
    if prompts.batched:
        raise ValueError("stream: takes one text at a time; generate() takes several")
    return model.tokenizer.pieces((tokens.item() for tokens in steps), after=prompts.rows[0])


def _read_prompts(model: Module, prompt: Any) -> _Prompts:
    first = prompt[0] if isinstance(prompt, (list, tuple)) and prompt else None
    if isinstance(prompt, str) or isinstance(first, (str, Mapping)):
        tokenizer = getattr(model, "tokenizer", None)
        if tokenizer is None:
            raise ValueError("generate: this model has no tokenizer, so the prompt must be tokens")
        kind, batched = "chat" if isinstance(first, Mapping) else "text", isinstance(first, str)
        rows = [tokenizer.encode(each) for each in (prompt if batched else [prompt])]
    else:
        prompt = np.asarray(prompt) if first is None else prompt
        kind, batched = "tokens", np.ndim(prompt) > 1 if first is None else np.ndim(first) > 0
        rows = list(prompt) if batched else [prompt]
    rows = [np.asarray(row) for row in rows]
    if not rows or not all(row.size for row in rows):
        raise ValueError("generate: a prompt needs at least one token")
    vocabulary = model.embed.num_embeddings if hasattr(model, "new_cache") else 2**31
    for row in rows:
        if row.ndim != 1 or row.dtype.kind not in "iu":
            raise TypeError(f"generate: a prompt is text or a row of whole numbers, got {row.dtype} {row.shape}")
        if len(wrong := row[(row < 0) | (row >= vocabulary)]):
            raise IndexError(f"generate: the prompt has token {wrong[0]}, which is not in the vocabulary")
    return _Prompts([row.astype(np.int32) for row in rows], kind, batched)


def _stop_tokens(model: Module, given: Sequence[int] | None) -> np.ndarray:
    stops = getattr(model, "stop_tokens", ()) if given is None else given
    stops = np.array(list(stops) if isinstance(stops, Iterable) else [stops])
    if stops.size and stops.dtype.kind not in "iu":
        raise TypeError(f"generate: stop_tokens are whole numbers, got {given!r}")
    return stops


def _new_tokens(
    model: Module,
    prompts: _Prompts,
    count: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    stop_tokens: Sequence[int] | None,
    context: int | None,
) -> Iterator[np.ndarray]:
    """Checks its arguments at once, and runs as it is iterated."""
    settings, rows = sampling_settings("generate", temperature, top_k, top_p), prompts.rows
    stops = _stop_tokens(model, stop_tokens)
    if operator.index(count) < 0:
        raise ValueError(f"generate: max_new_tokens cannot be negative, got {count}")
    longest = max(map(len, rows))
    if context is not None:
        if operator.index(context) < 1:
            raise ValueError(f"generate: context must be positive, got {context}")
    elif not hasattr(model, "new_cache"):
        raise ValueError(f"generate: {type(model).__name__} has no cache; pass context=, the length it was trained on")
    elif longest + count > model.max_tokens:
        raise ValueError(
            f"generate: a prompt of {longest} tokens and {count} new ones are more than the model's "
            f"{model.max_tokens}; ask for fewer, or pass context= to read only the latest"
        )

    def steps() -> Iterator[np.ndarray]:
        window = context and WindowDecoder(model, len(rows), context)
        with nullcontext(window) if window else _kept_decoder(model, len(rows), longest + count) as decoder:
            ended = np.full(len(rows), -1)
            with closing(decoder.run(rows, count, settings)) as run:
                for tokens in run:
                    yield (tokens := np.where(ended < 0, tokens, ended))
                    ended = np.where(np.isin(tokens, stops), tokens, -1)
                    if ended.min() >= 0:
                        break

    return steps() if count else iter(())


@contextmanager
def _kept_decoder(model: Module, batch: int, tokens: int) -> Iterator[Decoder]:
    """A model keeps its last decoder, for the captured steps in it. That is taken away while it is in use."""
    use = batch, mode.autocast, runtime.current().revision
    last_use, decoder = vars(model).pop("_decoder", (None, None))
    if use != last_use or decoder.capacity < tokens:
        decoder = CachedDecoder(model, batch, min(max(power_of_two_above(tokens), _SMALLEST_CACHE), model.max_tokens))
    try:
        yield decoder
    finally:
        vars(model)["_decoder"] = use, decoder
