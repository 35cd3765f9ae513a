"""Renders a conversation with one of a model's chat templates."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from trtkit.errors import TrtkitError
from trtkit.runtime.text.control_tokens import ControlTokens, revealed
from trtkit.runtime.text.encoding import too_long
from trtkit.runtime.text.messages import REASONING_KEYS, template_messages, template_tools
from trtkit.runtime.text.sandbox import SandboxedTemplate
from trtkit.runtime.text.template_shape import Message, TemplateShape

TOOL_USE = "tool_use"  # the name of the template that a model has for conversations with tools
MAX_DEPTH = 128  # of the JSON in a conversation, its tools and its variables

_MIN_ROOM, _VALUES_A_TOKEN = 2**12, 4
_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
_TEXT_KEYS = ("content", *REASONING_KEYS)
_END_OF_TEXT = f"end{secrets.randbits(96)}"


@dataclass(frozen=True)
class Chat:
    """A conversation in its template's form."""

    messages: list[Message]
    variables: dict[str, Any]
    continues: bool  # the reply goes on with the last message, instead of answering it


class ChatTemplate:
    def __init__(self, name: str, source: str, special_tokens: Mapping[str, Any], backend: Tokenizer) -> None:
        try:
            self._template = SandboxedTemplate(source)
        except Exception as error:  # Jinja's, or Python's on the code that Jinja made
            raise TrtkitError(f"The model's chat template failed to compile: {error}") from None
        self._name = name
        self._source, self._backend, self._variables = source, backend, _DEFAULTS | dict(special_tokens)
        # A template that is only for tools may fail without any.
        self._shapes = {has: TemplateShape(self._template, self._variables, has) for has in (False, True)}

    def prepare(self, messages: Sequence[Any], variables: Mapping[str, Any], max_length: int | None) -> Chat:
        """`variables` are transformers' arguments: `tools`, `continue_final_message` and any that the template has."""
        if not (isinstance(messages, list | tuple) and messages):
            raise TrtkitError('"messages" must be a list of at least one message.')
        # Each message takes a token at least. A template may leave out parts of a tool's schema, so they count less.
        room = max(max_length or sys.maxsize, _MIN_ROOM)
        if len(messages) > room:
            raise too_long(f"{len(messages)} messages", max_length)
        variables = dict(variables)
        continues = variables.pop("continue_final_message", False)
        if variables.setdefault("add_generation_prompt", not continues) and continues:
            raise TrtkitError("continue_final_message and add_generation_prompt exclude each other. Set only one.")
        if variables.get("documents") and "documents" not in self._template.names:
            raise TrtkitError("The model's chat template has no place for documents. Put their text in a message.")
        _check_extent([messages, variables], room, max_length)

        tools = variables.pop("tools", None)
        shape = self._shapes[bool(tools)]
        conversation = template_messages(messages, shape)
        if tools:
            variables["tools"] = template_tools(tools, shape)
            if self._name != TOOL_USE and shape.drops_tools(has_system=conversation[0]["role"] == "system"):
                raise TrtkitError(
                    "The model's chat template has no place for tools. Leave them out, or use another model."
                )
        if calls := [message["tool_calls"] for message in conversation if "tool_calls" in message]:
            _check_extent(calls, room, max_length)  # their arguments were text until now
        return Chat(conversation, variables, continues)

    def render(self, chat: Chat) -> str:
        messages = [*chat.messages[:-1], _with_end_marked(chat.messages[-1])] if chat.continues else chat.messages
        try:
            text = self._template.render({**self._variables, **chat.variables, "messages": messages})
        except TrtkitError:
            raise
        except Exception as error:  # a template can raise anything
            reason = revealed(str(error))[:1000]
            raise TrtkitError(f"The model's chat template failed on this conversation: {reason}") from None
        if not chat.continues:
            return text
        text, found, rest = text.rpartition(_END_OF_TEXT)
        if not found:
            raise TrtkitError("The model's chat template leaves out the last message, so it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()

    def guarded(self, chat: Chat) -> Chat | None:
        """The chat with the control tokens in its text hidden from the tokenizer, or None if it has none.

        System messages are the application's own, and keep theirs. So do the assistant's, in which templates look
        for such tokens as </think>, but for those that frame turns: a model can be told to repeat a user's text.
        """
        hide = self.control_tokens.hidden
        messages = [message if message["role"] == "system" else self._hidden(message) for message in chat.messages]
        variables = {key: value if key.endswith("_token") else hide(value) for key, value in chat.variables.items()}
        guarded = Chat(messages, variables, chat.continues)
        return None if guarded == chat else guarded

    def _hidden(self, message: Message) -> Message:
        hide, hidden = self.control_tokens.hidden, {}
        for key, value in message.items():
            if key == "role":  # of which the template may build a control token
                hidden[key] = value
            elif key in _TEXT_KEYS:
                hidden[key] = self._turn_tokens.hidden(value) if message["role"] == "assistant" else hide(value)
            else:
                hidden[hide(key)] = hide(value)
        return hidden

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """The special tokens, and the added ones that this template writes as markers, such as <tool_call>."""
        written = self._source + self._plain_text
        return ControlTokens(
            self._backend,
            lambda token: token.special or (token.content[0] in "<[" and token.content in written),
            self._template,
        )

    @property
    def _plain_text(self) -> str:
        return self._shapes[False].plain_text or self._shapes[True].plain_text

    @cached_property
    def _turn_tokens(self) -> ControlTokens:
        written = self._plain_text + str(self._variables.get("eos_token"))
        # Some templates put an empty <think></think> in every turn.
        frames = {text for text in self.control_tokens.texts if text in written and "think" not in text.lower()}
        return ControlTokens(self._backend, lambda token: token.content in frames, self._template)


def _with_end_marked(message: Message) -> Message:
    """The space shows whether the template trims the text."""
    content, mark = message.get("content"), f"{_END_OF_TEXT} "
    if content is None or "tool_calls" in message:
        raise TrtkitError("continue_final_message needs a last message that ends in text, not in tool calls.")
    marked = content + mark if isinstance(content, str) else [content[0] | {"text": content[0]["text"] + mark}]
    return message | {"content": marked}


def _check_extent(values: list[Any], room: int, max_length: int | None) -> None:
    """A level at a time, so that neither depth nor width costs more than the limits allow."""
    count = 0
    for _ in range(MAX_DEPTH):
        containers = [
            value.values() if isinstance(value, dict) else value
            for value in values
            if isinstance(value, dict | list | tuple)
        ]
        if not containers:
            return
        if (count := count + sum(map(len, containers))) > _VALUES_A_TOKEN * room:
            raise too_long(f"over {_VALUES_A_TOKEN * room} JSON values", max_length)
        values = [value for container in containers for value in container]
    raise TrtkitError(f"The conversation or its tools are nested over {MAX_DEPTH} levels deep. Flatten them.")
