"""Renders a conversation with one of a model's chat templates."""

from __future__ import annotations

import json
import re
import secrets
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from trtkit.errors import TrtkitError
from trtkit.runtime.text.control_tokens import ControlTokens, revealed
from trtkit.runtime.text.encoding import too_long
from trtkit.runtime.text.messages import REASONING_KEYS, template_messages, template_tools
from trtkit.runtime.text.prompts import ChatOptionError
from trtkit.runtime.text.sandbox import SandboxedTemplate
from trtkit.runtime.text.template_shape import Message, TemplateShape

if TYPE_CHECKING:
    from trtkit.runtime.tools.reply_format import CallWriter, ReplyFormat

TOOL_USE = "tool_use"  # the name of the template that a model has for conversations with tools
MAX_DEPTH = 128  # of the JSON in a conversation, its tools and its variables

_MIN_ROOM, _VALUES_A_TOKEN = 2**12, 4
_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
_TEXT_KEYS = ("content", *REASONING_KEYS)
_END_OF_TEXT = f"end{secrets.randbits(96)}"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's name, and DeepSeek's and Granite's
_SIGNS_OF_REASONING = re.compile("think|thought|reasoning", re.IGNORECASE)


@dataclass(frozen=True)
class Chat:
    """A conversation in its template's form."""

    messages: list[Message]
    variables: dict[str, Any]
    continues: bool  # the reply goes on with the last message, instead of answering it
    # For a template that has no place for them, calls go in a message's text, and tools in the system message's.
    writes_calls: bool = False
    lists_tools: bool = False


class ChatTemplate:
    def __init__(
        self,
        name: str,
        source: str,
        special_tokens: Mapping[str, Any],
        backend: Tokenizer,
        response_template: Any,
        end_tokens: Collection[int],
    ) -> None:
        try:
            self._template = SandboxedTemplate(source)
        except Exception as error:  # Jinja's, or Python's on the code that Jinja made
            raise TrtkitError(f"The model's chat template failed to compile: {error}") from None
        self._name = name
        self._source, self._backend, self._variables = source, backend, _DEFAULTS | dict(special_tokens)
        # A template that is only for tools may fail without any.
        self._shapes = {has: TemplateShape(self._template, self._variables, has) for has in (False, True)}
        self._response_template, self._end_tokens = response_template, end_tokens
        self._may_reason = bool(response_template or _SIGNS_OF_REASONING.search(source))
        self._formats: dict[bool, ReplyFormat] = {}
        self._heeded_efforts: dict[str, bool] = {}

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
        conversation = template_messages(messages, shape, can_write_calls=lambda: bool(self._call_writer))
        lists_tools = False
        if tools:
            variables["tools"] = template_tools(tools, shape)
            lists_tools = self._name != TOOL_USE and shape.drops_tools(has_system=conversation[0]["role"] == "system")
            if lists_tools and (shape.drops_role("system", is_first=True) or not self._call_writer):
                raise ChatOptionError(
                    "The model's chat template has no place for tools. Leave them out, or use another model."
                )
        if calls := [message["tool_calls"] for message in conversation if "tool_calls" in message]:
            _check_extent(calls, room, max_length)  # their arguments were text until now
        return Chat(conversation, variables, continues, bool(calls) and shape.call_form is None, lists_tools)

    def render(self, chat: Chat) -> str:
        messages = [*chat.messages[:-1], _with_end_marked(chat.messages[-1])] if chat.continues else chat.messages
        if chat.writes_calls or chat.lists_tools:
            messages = self._with_tools_as_text(messages, chat)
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
        guarded = replace(chat, messages=messages, variables=variables)
        return None if guarded == chat else guarded

    def effort_variables(self, effort: Any) -> dict[str, Any]:
        """OpenAI's `reasoning_effort`. Refuses one that the template gives no sign of heeding."""
        if effort not in _EFFORTS:
            problem = f"reasoning_effort must be one of {', '.join(_EFFORTS)}, not {effort!r:.100}."
        elif self._heeds(effort):
            return _effort_variables(effort)
        elif effort == "none":
            problem = "This model's chat template always makes it reason, so reasoning_effort cannot be none."
        else:
            problem = 'This model\'s chat template has no levels of reasoning_effort. Leave it out, or give "none".'
        raise ChatOptionError(problem, "reasoning_effort")

    def reply_format(self, with_calls: bool) -> ReplyFormat | None:
        """Found when first asked for. None, at no cost, where a reply can only be plain text."""
        if not (with_calls or self._may_reason):
            return None
        if with_calls not in self._formats:
            from trtkit.runtime.tools.discovery import Evidence, find_format

            added = self._backend.get_added_tokens_decoder().items()
            # Those that llguidance keeps out of text.
            controls = {t.content: i for i, t in added if t.special or t.content[0] + t.content[-1] == "<>"}
            evidence = Evidence(
                self._trial,
                self._source,
                lambda: self._shapes[True].call_form is not None,
                self._response_template,
                controls,
                self._end_tokens,
            )
            self._formats[with_calls] = find_format(evidence, with_calls)
        return self._formats[with_calls]

    @property
    def _call_writer(self) -> CallWriter | None:
        found = self.reply_format(with_calls=True)
        return found.write_calls if found else None

    def _heeds(self, effort: str) -> bool:
        """A template that can only turn reasoning on and off takes any level for on."""

        def prompt(level: str) -> str:
            return self._trial([{"role": "user", "content": "Hello"}], _effort_variables(level))

        if effort not in self._heeded_efforts:
            if effort == "none":
                span = found.reasoning if (found := self.reply_format(with_calls=False)) else None
                heeds = not (found and span and prompt(effort).rstrip().endswith(found.markers.spelled(span.open)))
            else:
                heeds = len({prompt(level) for level in ("none", "low", "high")}) > 1
            self._heeded_efforts[effort] = heeds
        return self._heeded_efforts[effort]

    def _trial(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Empty if the template fails. Calls that it would put in several turns count as failing."""
        shape = self._shapes["tools" in variables]
        try:
            conversation = template_messages(messages, shape)
            return self.render(Chat(conversation, variables, False)) if len(conversation) == len(messages) else ""
        except TrtkitError:
            return ""

    def _with_tools_as_text(self, messages: list[Message], chat: Chat) -> list[Message]:
        """Only now, so that control tokens which were typed in them have been hidden."""
        write, messages = self._call_writer, list(messages)
        assert write
        for index, message in enumerate(messages):
            if chat.writes_calls and "tool_calls" in message:
                calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
                messages[index] = _with_text({k: v for k, v in message.items() if k != "tool_calls"}, write(calls), "")
        if chat.lists_tools:
            tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in chat.variables["tools"])
            example = write([("tool_name", {"argument_name": "value"})]).strip()
            text = f"You can call these tools:\n{tools}\n\nWrite a call like this:\n{example}"
            if messages[0]["role"] != "system":
                messages[:0] = template_messages([{"role": "system", "content": ""}], self._shapes[True])
            messages[0] = _with_text(messages[0], text, "\n\n")
        return messages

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
    if message.get("content") is None or "tool_calls" in message:
        raise TrtkitError("continue_final_message needs a last message that ends in text, not in tool calls.")
    return _with_text(message, f"{_END_OF_TEXT} ", "")


def _with_text(message: Message, text: str, separator: str) -> Message:
    """After the text that it has."""
    content = message.get("content") or ""
    own = content if isinstance(content, str) else content[0]["text"]
    joined = own + separator + text if own else text
    return message | {"content": joined if isinstance(content, str) else [content[0] | {"text": joined}]}


def _effort_variables(effort: str) -> dict[str, Any]:
    return dict.fromkeys(_THINKING_SWITCHES, effort != "none") | {"reasoning_effort": effort}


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
