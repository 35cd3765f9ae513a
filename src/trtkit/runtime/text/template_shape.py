"""Learns what a chat template expects, and what it would leave out, by rendering small trial conversations."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trtkit.runtime.text.sandbox import SandboxedTemplate

Message = dict[str, Any]

# Looked for in the rendered text. Digits outlast a template that changes case.
_TEXT, _OTHER_TEXT, _VALUE, _OTHER_VALUE, _CALLED = "t7401", "t7402", "t7403", "t7404", "t7405"
_USER, _ASSISTANT = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}
_SYSTEM = {"role": "system", "content": "Be brief."}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "tool", "description": "B", "parameters": _PARAMETERS}}
_BLANK_CONTENTS: tuple[Message, ...] = ({}, {"content": ""}, {"content": None})


@dataclass(frozen=True)
class CallForm:
    """How the template takes an assistant's tool calls and their results."""

    text_arguments: bool = False  # JSON text instead of an object
    blank_contents: Sequence[Message] = _BLANK_CONTENTS  # the ways to say that a turn has no text
    beside_text: bool = True  # a turn may have both text and calls
    text_beside_reasoning: bool = True  # and reasoning too
    parallel: bool = True  # a turn may have several calls
    short_ids: bool = False  # ids have nine letters or digits, as Mistral's do
    named_results: bool = False  # a result must repeat its function's name


class TemplateShape:
    """Each trial runs when its answer is first needed.

    Something counts as dropped only if a trial renders without it. Where a trial fails, the real conversation is
    left to fail with the template's own words.
    """

    def __init__(self, template: SandboxedTemplate, variables: Mapping[str, Any], has_tools: bool) -> None:
        self._template = template
        self._variables = {**variables, "tools": [_TOOL] if has_tools else None}
        self._dropped_roles: dict[tuple[str, bool], bool] = {}
        self._dropped_tools: dict[bool, bool] = {}

    @cached_property
    def needs_content_parts(self) -> bool:
        def shows(content: Any) -> bool:
            return _TEXT in self._attempt([_USER | {"content": content}], {})

        return not shows(_TEXT) and shows([{"type": "text", "text": _TEXT}])

    @cached_property
    def plain_text(self) -> str:
        """What the template puts around turns of plain text."""
        turns = [_USER, _ASSISTANT, _USER]
        return self._render([_SYSTEM, *turns], add_generation_prompt=False) or self._render(turns)

    @cached_property
    def takes_second_system(self) -> bool:
        return _shows(
            self._render([_SYSTEM | {"content": _TEXT}, _SYSTEM | {"content": _OTHER_TEXT}, _USER]), _TEXT, _OTHER_TEXT
        )

    def drops_role(self, role: str, is_first: bool) -> bool:
        if role in ("user", "assistant") or not self._shows_history:
            return False
        if role not in ("system", "tool") and role not in self._template.words:
            role = "other"  # all the same to the template, and a request may hold any number of them
        if (role, is_first) not in self._dropped_roles:
            message = {"role": role, "content": _TEXT}
            if role == "tool":
                trials = [self._call_trial(self.call_form or CallForm(), result=_TEXT)]
            elif is_first:
                trials = [self._render([message, _USER])]
            else:
                trials = [self._render([_USER, _ASSISTANT, message, _USER]), self._render([_SYSTEM, message, _USER])]
            self._dropped_roles[role, is_first] = any(trials) and not any(_TEXT in text for text in trials)
        return self._dropped_roles[role, is_first]

    def drops_tools(self, has_system: bool) -> bool:
        if has_system not in self._dropped_tools:
            messages = [_SYSTEM, _USER] if has_system else [_USER]
            text = self._render(messages, tools=[_TOOL])
            self._dropped_tools[has_system] = bool(text) and text == self._render(messages, tools=None)
        return self._dropped_tools[has_system]

    @cached_property
    def needs_whole_tools(self) -> bool:
        """OpenAI lets a tool leave out its description and its parameters."""
        return not self._render([_USER], tools=[{"type": "function", "function": {"name": "tool"}}])

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if the template shows tool calls in no form."""
        for as_text in (False, True):
            trials = [self._call_trial(CallForm(as_text, [blank])) for blank in _BLANK_CONTENTS]
            # Python's spelling of an object or of null means that the template printed what it did not expect.
            shown = [i for i, text in enumerate(trials) if _VALUE in text and f"{{'key': '{_VALUE}'}}" not in text]
            if shown:
                fewest = min(trials[index].count("None") for index in shown)
                form = CallForm(as_text, [_BLANK_CONTENTS[i] for i in shown if trials[i].count("None") == fewest])
                return CallForm(
                    as_text,
                    form.blank_contents,
                    beside_text=_VALUE in self._call_trial(form, content=_TEXT),
                    text_beside_reasoning=bool(self._call_trial(form, content=_TEXT, thinking=_OTHER_TEXT)),
                    parallel=_shows(self._call_trial(form, values=(_VALUE, _OTHER_VALUE)), _VALUE, _OTHER_VALUE),
                    short_ids=_VALUE not in self._call_trial(form, id_length=29),
                    named_results=self._call_trial(form, named=False).count(_CALLED)
                    < self._call_trial(form).count(_CALLED),
                )
        # A template may show only which function was called.
        names_calls = _CALLED in self._call_trial(form := CallForm(blank_contents=[{"content": ""}]), named=False)
        return form if names_calls or not self._shows_history else None

    @cached_property
    def _shows_history(self) -> bool:
        """One that does not leaves out earlier turns by design, whatever their roles."""
        return _TEXT in self._render([_USER | {"content": _TEXT}, _ASSISTANT, _USER])

    @cached_property
    def takes_text_arguments(self) -> bool:
        form = self.call_form
        return form is not None and _VALUE in self._call_trial(CallForm(True, form.blank_contents))

    def _call_trial(
        self,
        form: CallForm,
        content: str = "",
        values: Sequence[str] = (_VALUE,),
        result: str = "Done",
        id_length: int = 9,
        named: bool = True,
        **more: str,
    ) -> str:
        calls, results = [], []
        for index, value in enumerate(values):
            call_id, arguments = str(index) * id_length, {"key": value}
            function = {"name": _CALLED, "arguments": json.dumps(arguments) if form.text_arguments else arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append(
                {"role": "tool", "tool_call_id": call_id, "content": result} | ({"name": _CALLED} if named else {})
            )
        turn = {
            "role": "assistant",
            **({"content": content} if content else form.blank_contents[0]),
            "tool_calls": calls,
            **more,
        }
        return self._render([_USER, turn, *results])

    def _render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        if self.needs_content_parts:
            messages = [{**m, "content": [{"type": "text", "text": m.get("content") or ""}]} for m in messages]
        return self._attempt(messages, variables)

    def _attempt(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Empty if the template fails."""
        try:
            return self._template.render({**self._variables, **variables, "messages": messages})
        except Exception:  # a template can raise anything
            return ""


def _shows(text: str, *wanted: str) -> bool:
    return all(each in text for each in wanted)
