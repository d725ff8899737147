"""Between text and tokens."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import numpy as np

from gpulab.models.files import Checkpoint, optional

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class Tokenizer:
    """A checkpoint's `tokenizer.json` and chat template. `backend` is the `tokenizers.Tokenizer` itself."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._description = checkpoint.need("tokenizer.json").read_text(encoding="utf-8-sig")
        settings = checkpoint.settings("tokenizer_config.json")
        self._checkpoint, self._template = checkpoint, settings.get("chat_template")
        self._special = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, (str, dict))
        }

    @functools.cached_property
    def backend(self) -> Any:
        backend = optional("tokenizers").Tokenizer.from_str(self._description)
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def chat_template(self) -> str | None:
        if isinstance(self._template, list):
            return {each["name"]: each["template"] for each in self._template}.get("default")
        path = None if self._template else self._checkpoint.find("chat_template.jinja")
        return path.read_text(encoding="utf-8-sig") if path else self._template

    def encode(self, text: str | Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens of a text, or of chat messages up to where the reply begins."""
        if isinstance(text, str):
            return self.backend.encode(text).ids
        return self.backend.encode(self.chat(text), add_special_tokens=False).ids

    def decode(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        """The text of a token or of a row of them."""
        return self.backend.decode(np.atleast_1d(np.asarray(tokens)).tolist(), skip_special_tokens)

    def pieces(self, tokens: Iterable[int], after: Sequence[int] | np.ndarray = ()) -> Iterator[str]:
        """The text of tokens as they come. One that ends inside a character is held until the character is whole."""
        # A token's text depends on the one before it, so each is decoded behind those of the last piece.
        shown, held = [int(token) for token in after], []
        for token in tokens:
            held.append(token)
            piece = self._added(shown, held)
            if piece and not piece.endswith(_UNFINISHED):
                yield piece
                shown, held = held, []
        if piece := self._added(shown, held):
            yield piece

    def _added(self, shown: list[int], new: list[int]) -> str:
        return self.decode(shown + new)[len(self.decode(shown)) :]

    def chat(self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        """Messages, each with a "role" and a "content", in the form that the model was tuned on."""
        if self.chat_template is None:
            raise ValueError("chat: this checkpoint has no chat template; give it plain text")

        def refuse(reason: str) -> NoReturn:
            raise ValueError(f"chat: {reason}")

        # The template comes with the checkpoint, so it runs in a sandbox.
        sandbox = optional("jinja2.sandbox").ImmutableSandboxedEnvironment
        environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        return environment.from_string(self.chat_template).render(
            messages=messages, add_generation_prompt=add_generation_prompt, tools=None, raise_exception=refuse,
            strftime_now=datetime.now().strftime, **self._special,
        )  # fmt: skip
