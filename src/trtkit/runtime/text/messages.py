"""Turns any spelling of a conversation, OpenAI's or transformers', into the one that a chat template expects."""

from __future__ import annotations

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.runtime.text.template_shape import CallForm, Message, TemplateShape

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {"developer": "system", "function": "tool"}  # OpenAI's newer and older names
# The types of part that hold text, and the key under which each has it.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_ROLE = re.compile(r"[\w -]{1,64}")  # templates build control tokens from it
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def template_messages(
    messages: Sequence[Any], shape: TemplateShape, can_write_calls: Callable[[], bool] = lambda: False
) -> list[Message]:
    """Refuses what the template would leave out. The caller's messages stay as they are."""
    conversation = _with_one_system_turn([_standard(message) for message in messages], shape)
    for index, message in enumerate(conversation):
        if shape.drops_role(message["role"], is_first=index == 0):
            raise TrtkitError(
                f"The model's chat template has no place for a {message['role']} message at messages[{index}]. "
                "Put its text in a user message."
            )
    if any("tool_calls" in message for message in conversation):
        if (form := shape.call_form or (CallForm() if can_write_calls() else None)) is None:
            raise TrtkitError(
                "The model's chat template has no place for tool calls. Write them as text, or use another model."
            )
        conversation = _with_tool_calls_shaped(conversation, form, shape)
    if shape.needs_content_parts:
        for message in conversation:
            message["content"] = [{"type": "text", "text": message.get("content") or ""}]
    return conversation


def template_tools(tools: Any, shape: TemplateShape) -> list[Mapping[str, Any]]:
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise TrtkitError(f'"tools" must be a list of objects, each the JSON schema of a tool, not {tools!r:.100}.')
    return [_completed(tool) for tool in tools] if shape.needs_whole_tools else list(tools)


def _completed(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(function := tool.get("function"), Mapping):
        return tool
    description, parameters = function.get("description") or "", function.get("parameters") or {"type": "object"}
    if isinstance(parameters, Mapping):
        parameters = {**parameters, "properties": parameters.get("properties") or {}}
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _standard(given: Any) -> Message:
    """Without nulls, with text for content, and with tool calls in today's form. Keys that are not known pass on."""
    if hasattr(given, "model_dump"):  # a reply of the openai package, appended to its own history
        given = given.model_dump()
    if not (
        isinstance(given, dict | Mapping) and isinstance(given.get("role"), str) and _ROLE.fullmatch(given["role"])
    ):
        raise TrtkitError(f'A message needs a "role", such as "user", and a "content" of text, unlike {given!r:.100}.')
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"] = _ROLES.get(message["role"], message["role"])
    if "audio" in message:
        raise TrtkitError('The "content" of a message must be text, not audio.')

    calls, legacy_call = message.pop("tool_calls", None) or [], message.pop("function_call", None)
    if not isinstance(calls, list | tuple) or ((calls or legacy_call) and role != "assistant"):
        raise TrtkitError(f'"tool_calls" must be a list, in a message of the assistant, unlike {given!r:.100}.')
    if calls or legacy_call:
        message["tool_calls"] = [_standard_call(call) for call in calls or [legacy_call]]

    content = message.get("content") or message.pop("refusal", None) or message.get("content")
    if content is not None or role not in ("assistant", "tool"):
        message["content"] = _text(content)
    elif "tool_calls" not in message:
        message["content"] = ""
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message |= dict.fromkeys(REASONING_KEYS, _text(next(filter(None, reasoning), "")))
    return message


def _text(content: Any) -> str:
    """Parts are joined, since most templates would print the list itself."""
    if isinstance(content, str):
        return content
    texts: list[Any] = [_part_text(part) for part in content] if isinstance(content, list | tuple) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise TrtkitError(f'The "content" of a message must be text, or a list of text parts, not {content!r:.100}.')
    return "\n".join(texts)


def _part_text(part: Any) -> Any:
    if isinstance(part, Mapping) and (key := _TEXT_PARTS.get(str(part.get("type") or "text"))):
        return part.get(key)
    return part


def _standard_call(call: Any) -> Message:
    function = call
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    elif isinstance(call, Mapping):
        function = call.get("function") or call
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise TrtkitError(f'A tool call needs a "function" with a "name", unlike {call!r:.100}.')
    arguments = {} if function.get("arguments") is None else function["arguments"]
    if not isinstance(arguments, str | Mapping):
        raise TrtkitError(f'The "arguments" of a tool call must be an object or its JSON, not {arguments!r:.100}.')
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _with_one_system_turn(conversation: list[Message], shape: TemplateShape) -> list[Message]:
    """Clients often open with both a system and a developer message, and many templates take only one."""
    count = next((i for i, message in enumerate(conversation) if message["role"] != "system"), len(conversation))
    if count < 2 or shape.takes_second_system:
        return conversation
    text = "\n\n".join(message["content"] for message in conversation[:count])
    return [conversation[0] | {"content": text}, *conversation[count:]]


def _with_tool_calls_shaped(conversation: list[Message], form: CallForm, shape: TemplateShape) -> list[Message]:
    shaped, waiting, number = list[Message](), deque(conversation), 0
    while waiting:
        message = waiting.popleft()
        if not (calls := message.get("tool_calls")):
            shaped.append(message)
            continue
        results = []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        for call in calls:
            call["function"]["arguments"] = _arguments(call["function"], form.text_arguments, shape)
            if form.short_ids:
                call.setdefault("id", f"call{(number := number + 1):05}")
        answered = list(_answered_calls(calls, results))
        for result, call in zip(results, answered, strict=True):
            if call and "id" in call:
                result.setdefault("tool_call_id", call["id"])
            if call and form.named_results:
                result.setdefault("name", call["function"]["name"])

        if message.get("content") and not form.beside_text:
            shaped.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "tool_calls": calls}
        elif message.get("content") and message.get("thinking") and not form.text_beside_reasoning:
            # gpt-oss's template would show the text as reasoning anyway.
            message |= dict.fromkeys(REASONING_KEYS, f"{message['thinking']}\n\n{message.pop('content')}")
        turns = [(message, results)] if form.parallel else _one_call_a_turn(message, results, answered)
        for turn, own_results in turns:
            if not turn.get("content"):
                blank = {"content": turn.pop("content")} if "content" in turn else {}
                turn |= blank if blank in form.blank_contents else form.blank_contents[0]
            shaped += [turn, *own_results]
    if form.short_ids:
        _shorten_ids(shaped)
    return shaped


def _arguments(function: Message, as_text: bool, shape: TemplateShape) -> Any:
    arguments = function["arguments"]
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "null")
        except (ValueError, RecursionError):
            parsed = arguments
        if parsed is not None and as_text:
            return arguments
        if parsed is not None and not isinstance(parsed, dict):
            # A model can write broken JSON, which its client then sends back as history.
            if shape.takes_text_arguments:
                return arguments
            raise TrtkitError(
                f'The model\'s chat template needs the "arguments" of {function["name"]:.100} to be a JSON object, '
                f"not {arguments!r:.100}."
            )
        arguments = parsed or {}
    try:
        return json.dumps(dict(arguments), ensure_ascii=False) if as_text else arguments
    except (TypeError, ValueError, RecursionError) as error:
        raise TrtkitError(f'The "arguments" of {function["name"]:.100} are not JSON: {error}.') from None


def _answered_calls(calls: list[Message], results: list[Message]) -> Iterator[Message | None]:
    """The call that each result answers: by id, or else by place."""
    by_id = {call["id"]: call for call in calls if "id" in call}
    ids_are_unique = len(by_id) == len(calls)
    for index, result in enumerate(results):
        named = by_id.get(str(result.get("tool_call_id"))) if ids_are_unique else None
        yield named or (calls[index] if index < len(calls) else None)


def _one_call_a_turn(
    message: Message, results: list[Message], answered: list[Message | None]
) -> list[tuple[Message, list[Message]]]:
    calls = message["tool_calls"]
    own: dict[int, list[Message]] = {id(call): [] for call in calls}
    for result, call in zip(results, answered, strict=True):
        own[id(call or calls[-1])].append(result)
    return [
        (({"role": "assistant"} if index else message) | {"tool_calls": [call]}, own[id(call)])
        for index, call in enumerate(calls)
    ]


def _shorten_ids(conversation: list[Message]) -> None:
    for message in conversation:
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
            if key in holder and not _SHORT_ID.fullmatch(text := str(holder[key])):
                holder[key] = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
