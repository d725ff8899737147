"""Between text and tokens."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpulab.models import chat
from gpulab.models.files import Checkpoint
from gpulab.models.vocabulary import Vocabulary

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class Tokenizer:
    """A checkpoint's vocabulary and chat template. `backend` is the `tokenizers.Tokenizer` itself."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._vocabulary = checkpoint, Vocabulary(checkpoint)

    @functools.cached_property
    def backend(self) -> Any:
        return self._vocabulary.backend()

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        return self._vocabulary.special_ids(self.backend)

    @functools.cached_property
    def chat_template(self) -> str | None:
        return self._templates.get("default")

    @functools.cached_property
    def _templates(self) -> dict[str, str]:
        """By name. Files of their own come before the settings."""
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        if found := {name: text for name, file in files.items() if (text := self._checkpoint.text(file))}:
            return found
        given = self._vocabulary.settings.get("chat_template") or {}
        if isinstance(given, list):
            return {each["name"]: each["template"] for each in given}
        return {"default": given} if isinstance(given, str) else given

    def encode(self, text: str | Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens of a text, or of chat messages up to where the reply begins."""
        if isinstance(text, str):
            return self.backend.encode(text).ids
        return self.backend.encode(self.chat(text), add_special_tokens=False).ids

    def decode(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        """The text of a token or of a row of them."""
        skipped = self._special_ids if skip_special_tokens else ()
        row = np.atleast_1d(np.asarray(tokens)).tolist()
        return self.backend.decode([token for token in row if token not in skipped], skip_special_tokens)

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

    def chat(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, **variables: Any) -> str:
        """Messages, each with a "role" and a "content", in the form that the model was tuned on.

        The template also gets `variables`, such as `tools=`, a list of JSON schemas.
        """
        if unknown := sorted(variables.keys() & {"continue_final_message", "chat_template", "tokenize"}):
            raise TypeError(f"chat: has no option {unknown[0]}")
        for_tools = None if variables.get("tools") is None else self._templates.get("tool_use")
        if (template := for_tools or self.chat_template) is None:
            raise ValueError("chat: this checkpoint has no chat template; give it plain text")
        defaults = {"tools": None, "documents": None, "add_generation_prompt": add_generation_prompt}
        return chat.render(template, messages, defaults | self._vocabulary.named_tokens | variables)
