"""The items and tools of a request, in the form that chat completions give them."""

from __future__ import annotations

from typing import Any

from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.json_text import Json
from trtkit.serve.openai.strict import unsupported

STATELESS = "This server keeps no state: send the whole conversation as input."
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_UNUSED_TOOL_KEYS = ("type", "output_schema")  # the second describes what the client will send back


def chat_messages(items: list[Json]) -> list[Json]:
    """The reasoning, text and calls of one turn are separate items, and become one message."""
    messages: list[Json] = []
    for index, item in enumerate(items):
        place, kind = f"input.{index}", item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "message":
            _turn(messages, without=("content",))["content"] = item.get("content")
        elif kind == "reasoning":
            if text := _reasoning_text(item, place):
                _turn(messages, without=("reasoning", "content", "tool_calls"))["reasoning"] = text
        elif kind == "function_call":
            function = {key: _text(item, key, place) for key in ("name", "arguments")}
            call = {"id": _text(item, "call_id", place), "type": "function", "function": function}
            _turn(messages).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            if item.get("output") is None:
                raise ApiError(400, f"{place} needs an output.", param=f"{place}.output")
            messages.append({"role": "tool", "tool_call_id": _text(item, "call_id", place), "content": item["output"]})
        elif kind == "item_reference":
            raise ApiError(400, f"{place} has no role, or refers to a stored item. {STATELESS}", param=place)
        else:
            raise ApiError(400, f"An item of type {kind!r:.100} is not supported.", param=f"{place}.type")
    return messages


def chat_tool(tool: object, place: str) -> Json:
    if not (isinstance(tool, dict) and tool.get("type") == "function"):
        raise ApiError(400, f'{place} must have the type "function": this server has no tools of its own.', param=place)
    for key, value in tool.items():
        if value and key not in (*_FUNCTION_KEYS, *_UNUSED_TOOL_KEYS):
            remedy = "Put its fields in the tool itself." if key == "function" else "Leave it out."
            raise unsupported(f"{place}.{key:.100}", remedy)
    return {"type": "function", "function": {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) is not None}}


def chat_tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return chat_tool(choice, "tool_choice")
    if not isinstance(choice.get("tools"), list):
        raise ApiError(400, "tool_choice.tools must be a list.", param="tool_choice.tools")
    tools = [chat_tool(tool, f"tool_choice.tools.{index}") for index, tool in enumerate(choice["tools"])]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _turn(messages: list[Json], without: tuple[str, ...] = ()) -> Json:
    """The last message, if it is the assistant's and has none of those keys yet. Otherwise a new one."""
    if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in without):
        messages.append({"role": "assistant"})
    return messages[-1]


def _reasoning_text(item: Json, place: str) -> str:
    """Another provider's may have only a summary, or nothing that can be read."""
    parts = item.get("content") or item.get("summary") or []
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise ApiError(400, f"The content of {place} must be a list of text parts.", param=place)
    return "\n".join(_text(part, "text", place) for part in parts)


def _text(item: Json, key: str, place: str) -> str:
    if not isinstance(text := item.get(key), str):
        raise ApiError(400, f'{place} needs text as its "{key}".', param=f"{place}.{key}")
    return text
