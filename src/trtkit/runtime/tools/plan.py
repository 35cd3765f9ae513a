"""What one conversation's options allow its reply to be."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.prompts import ChatOptionError, flag, is_continued, template_variables
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.runtime.tools.parameters import Tool
from trtkit.runtime.tools.reply_format import ReplyFormat

# Where the prompt leaves off. At "start" the model may still reason, and at "answer" no longer.
Stage = Literal["start", "reasoning", "answer", "content"]

_NAME = re.compile(r"\w[\w.:/-]{0,255}")
_TAIL_TOKENS = 32
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class ReplyPlan:
    format: ReplyFormat  # with calls only if the request has tools
    stage: Stage
    tools: Mapping[str, Tool]  # those that may be called
    must_call: bool
    is_parallel: bool
    is_guided: bool  # its content is held to a schema, a regex or choices
    continues: bool = False  # it goes on with the last message, so a space at its start is kept


def plan_reply(
    prompt: Mapping[str, Any], tokens: Sequence[int], params: SamplingParams, tokenizer: Tokenizer
) -> ReplyPlan | None:
    """None where the reply can only be plain text. `tokens` are the prompt's."""
    definitions, variables = prompt.get("tools") or (), template_variables(prompt)
    mode, names = _choice(prompt.get("tool_choice"))
    is_parallel = flag(prompt, "parallel_tool_calls", default=True)
    if mode == "required" and not definitions:
        raise ChatOptionError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    found = tokenizer.reply_format(variables, with_calls=bool(definitions))
    if definitions and not (found and found.calls):
        raise ChatOptionError(
            "Neither this model's chat template nor a response_template shows how it writes a tool call. Leave the "
            'tools out, or give them in "chat_template_kwargs" and read the calls from the text yourself.'
        )
    if found is None or not (found.calls or found.reasoning):
        return None
    if definitions and params.ignore_eos:
        raise ChatOptionError("A reply ends with its tool calls, so a request with tools cannot have ignore_eos.")

    tools = _tools(definitions, found)
    if unknown := [name for name in names or () if name not in tools]:
        raise ChatOptionError(f"tool_choice names {unknown[0]!r:.100}, which is not among the tools.", "tool_choice")
    allowed = {} if mode == "none" else tools if names is None else {name: tools[name] for name in names}
    choice = prompt.get("tool_choice")
    is_named = isinstance(choice, Mapping) and choice.get("type") != "allowed_tools"
    must_call, continues = mode == "required", is_continued(prompt)
    stage = _stage(found, prompt["messages"][-1] if continues else None, tokens, tokenizer)
    return ReplyPlan(found, stage, allowed, must_call, is_parallel and not is_named, bool(params.guide), continues)


def _choice(choice: Any) -> tuple[str, list[str] | None]:
    """The mode, and the names that it is limited to."""
    match choice:
        case None | "auto" | "none" | "required":
            return choice or "auto", None
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", [name]
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools},
        }:
            if all(isinstance(tool, Mapping) and tool.get("type") == "function" for tool in tools):
                return mode, [name for tool in tools for name in _choice(tool)[1] or ()]
    raise ChatOptionError(f"tool_choice must be {_CHOICES}, not {choice!r:.100}.", "tool_choice")


def _tools(definitions: Sequence[Mapping[str, Any]], found: ReplyFormat) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    name_ends = {literal[0] for syntax in found.calls for literal in syntax.after_name}
    for definition in definitions:
        function = definition.get("function", definition)  # transformers also takes a function by itself
        if (definition.get("type") or "function") != "function" or not isinstance(function, Mapping):
            raise ChatOptionError(f'Only tools of the type "function" are supported, not {definition!r:.100}.')
        name, parameters = function.get("name"), function.get("parameters")
        if not (isinstance(name, str) and _NAME.fullmatch(name) and name_ends.isdisjoint(name)):
            raise ChatOptionError(f"A tool needs a name of letters, digits, _, - and dots, not {name!r:.100}.")
        if name in tools:
            raise ChatOptionError(f"Two tools are named {name}. Rename one.")
        if not isinstance(parameters, Mapping | None):
            raise ChatOptionError(f"The parameters of {name} must be a JSON schema, not {parameters!r:.100}.")
        tools[name] = Tool(name, parameters, flag(function, "strict", default=False), found.calls[0].sorts_keys)
    return tools


def _stage(found: ReplyFormat, continued: Any, tokens: Sequence[int], tokenizer: Tokenizer) -> Stage:
    span, markers = found.reasoning, found.markers
    if continued is not None:
        text = str(continued.get("content") if isinstance(continued, Mapping) else continued.content)
        is_open = span and text.rfind(markers.spelled(span.open)) > text.rfind(markers.spelled(span.close))
        return "reasoning" if is_open else "content"
    if span is None:
        return "answer"
    tail = "".join(markers.marks.get(token) or tokenizer.piece(token) for token in tokens[-_TAIL_TOKENS:]).rstrip()
    if tail.endswith(span.open):
        return "reasoning"
    return "answer" if tail.endswith(span.close) and not found.content else "start"
