"""Chat templates, rendered as transformers renders them."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from gpulab.models.files import optional

_REASONING = "reasoning_content", "thinking", "reasoning"  # templates differ in their name for it


def render(template: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    if isinstance(messages, str) or not all(isinstance(message, Mapping) for message in messages):
        raise TypeError('chat: takes a list of messages, such as [{"role": "user", "content": "Hello"}]')
    try:
        return _compiled(template).render(variables, messages=[_with_reasoning(message) for message in messages])
    except optional("jinja2").TemplateError as error:
        raise ValueError(f"chat: the checkpoint's template fails: {error}") from None


def _with_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    for name in _REASONING:
        if (reasoning := message.get(name)) is not None:
            return {"thinking": reasoning} | dict(message) | {"reasoning_content": reasoning}
    return dict(message)


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> Any:
    extension: Any = optional("jinja2.ext").Extension

    class Generation(extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return optional("jinja2.nodes").Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    # The template comes with the checkpoint, so it runs in a sandbox.
    sandbox = optional("jinja2.sandbox").ImmutableSandboxedEnvironment
    environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation])
    environment.filters["tojson"] = _to_json  # Jinja's own is made for HTML: it escapes, and sorts keys
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
    return environment.from_string(template)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"chat: {reason}")
