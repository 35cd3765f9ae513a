"""Renders a model's chat template in a sandbox, with the helpers that Hugging Face templates count on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trtkit.errors import TrtkitError


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if not (isinstance(messages, list | tuple) and messages):
            raise TrtkitError('"messages" must be a list of at least one message.')
        name = "tool_use" if variables.get("tools") and "tool_use" in self._sources else "default"
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        checked = [_checked(message) for message in messages]
        try:
            return _compiled(self._sources[name]).render(defaults | dict(variables), messages=checked)
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise TrtkitError(f"The model's chat template failed on this conversation: {error}") from None


def _checked(message: Any) -> Mapping[str, Any]:
    """Text given in parts is joined, since most templates would print the list itself."""
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return message
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            return {**message, "content": "\n".join(part["text"] for part in content)}
    raise TrtkitError(f'A message needs a "role" and a "content" of text, unlike {message!r:.100}.')


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (declared by the base class)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    # Jinja's own filter escapes HTML and sorts keys.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source)
