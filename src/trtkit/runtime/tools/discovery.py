"""Finds a model's `ReplyFormat`, by rendering known turns through its chat template."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from trtkit.runtime.tools.call_trials import CALL_ID, FUNCTION, KEYS, OTHER_FUNCTION, call_syntax, shared_length
from trtkit.runtime.tools.descriptions import ResponseTemplate, writer_in_words
from trtkit.runtime.tools.markers import Markers
from trtkit.runtime.tools.reply_format import Call, CallSyntax, CallWriter, ReplyFormat, Span

_QUESTION, _THOUGHT, _ANSWER = "q7441", "r7442", "a7443"
_PARAMETERS = {"type": "object", "properties": {KEYS[0]: {"type": "string", "description": "A"}}, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "B", "parameters": _PARAMETERS}}
    for name in (FUNCTION, OTHER_FUNCTION)
]
_THINKING = {"enable_thinking": True, "thinking": True}
_UNIT = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|.", re.DOTALL)  # a tag, or any other character
# For templates that only open the reasoning, or only strip it from earlier turns.
_USUAL_REASONING = (Span("<think>", "</think>"), Span("[THINK]", "[/THINK]"), Span("<|channel>thought", "<channel|>"))
# Any other opening is more likely the turn's header, and would make reasoning of every answer.
_OPENS_REASONING = re.compile("think|thought|reason|analysis|to=self", re.IGNORECASE)
_HARMONY_CALL = "<|channel|>commentary json<|message|>"


@dataclass(frozen=True)
class Evidence:
    render: Callable[[list[dict[str, Any]], dict[str, Any]], str]  # of messages and variables; empty if that fails
    template_source: str
    renders_calls: Callable[[], bool]
    response_template: Any
    control_tokens: Mapping[str, int]
    end_tokens: Collection[int]


def find_format(evidence: Evidence, with_calls: bool) -> ReplyFormat:
    trials, described = _Trials(evidence), ResponseTemplate(evidence.response_template)
    found = trials.format_of_text(described)
    return trials.with_calls(found, described) if with_calls else found


class _Trials:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._markers = evidence, Markers(evidence.control_tokens)
        self._marked = self._markers.marked
        self._end_of_turn = self._turn({"content": _ANSWER}, {}).partition(_ANSWER)[2]

    def format_of_text(self, described: ResponseTemplate) -> ReplyFormat:
        found = self._shown_reasoning()
        stated = described.reasoning and self._span(described.reasoning)
        if stated and not (found and found.reasoning and found.reasoning.close.startswith(stated.close)):
            content = Span(self._marked(described.content_open), "") if described.content_open else None
            return ReplyFormat(self._markers, stated, content, source="response_template")
        source = self._evidence.template_source
        usual = next((span for span in _USUAL_REASONING if span.open in source or span.close in source), None)
        return found or ReplyFormat(self._markers, usual and self._span(usual))

    def with_calls(self, found: ReplyFormat, described: ResponseTemplate) -> ReplyFormat:
        for write, source in self._writers(found, described):
            if syntax := call_syntax(lambda calls, write=write: self._before_end(self._marked(write(calls)))):  # type: ignore[misc]
                return self._with_variants(replace(found, calls=(syntax,), write_calls=write, source=source))
        return found

    def _writers(self, found: ReplyFormat, described: ResponseTemplate) -> Iterator[tuple[CallWriter, str]]:
        def rendered(calls: Sequence[Call]) -> str:
            turn = self._turn(_calling(calls), {"tools": _TOOLS})
            if found.reasoning and not found.content:  # some templates give every turn an empty thought
                opening, close = re.escape(found.reasoning.open), re.escape(found.reasoning.close)
                turn = re.sub(rf"\A\s*({opening})?\s*{close}", "", turn)
            return self._markers.spelled(self._before_end(turn))

        renders = self._evidence.renders_calls()
        if described.write_calls:
            # A pattern does not tell which whitespace the model writes. A template that agrees with it does.
            if renders and described.opens_calls_in(rendered([(FUNCTION, {KEYS[0]: _ANSWER})])):
                yield rendered, "response_template"
            yield described.write_calls, "response_template"
        if renders:
            yield rendered, "chat template"
        elif in_words := writer_in_words(self._evidence.render([_asking()], {"tools": _TOOLS})):
            yield in_words, "chat template"

    def _with_variants(self, found: ReplyFormat) -> ReplyFormat:
        """Adds the forms that Llama 3, Granite and gpt-oss are known to write, and that their templates never show."""
        [syntax] = found.calls
        if syntax.opening == '{"name": "':
            openings = [syntax.opening, '{"type": "function", "name": "']
            if "<|python_tag|>" in self._evidence.template_source:
                openings += [self._marked("<|python_tag|>") + opening for opening in openings]
            return replace(found, calls=tuple(replace(syntax, opening=opening) for opening in openings))
        if (opening := self._markers.spelled(syntax.opening)).startswith("<|tool_call|>["):
            spelled_out = replace(syntax, opening=self._marked(opening.replace("|", "")))
            return replace(found, calls=(syntax, spelled_out))
        if self._markers.spelled(syntax.after_name[0]) == _HARMONY_CALL:
            kinds = (" <|constrain|>json", "<|constrain|>json", " json", "")
            after_name = tuple(self._marked(f"{kind}<|message|>") for kind in kinds)
            channel = self._marked("<|channel|>commentary")
            own = CallSyntax(f"{channel} {syntax.opening}", after_name, syntax.close, None, "", is_compact=True)
            return replace(found, calls=(syntax, own), preamble=channel + self._marked("<|message|>"))
        if found.content and found.reasoning:
            turn = self._turn({**_calling([(FUNCTION, {})]), "content": _ANSWER}, {"tools": _TOOLS})
            before, is_shown, _ = turn.partition(_ANSWER)
            if is_shown and before.strip() not in (found.content.open, found.reasoning.open):
                return replace(found, preamble=before.strip())
        return found

    def _shown_reasoning(self) -> ReplyFormat | None:
        thought = {"content": _ANSWER, "reasoning": _THOUGHT}
        turn = self._turn(thought, _THINKING, keeps_last_tag=True)
        before, is_shown, after = turn.partition(_THOUGHT)
        between, has_answer, after = after.partition(_ANSWER)
        if not (is_shown and has_answer and between.strip() and _OPENS_REASONING.search(self._markers.spelled(before))):
            return None
        # What opens an answer that follows no thought is a frame, unless it is just an empty thought.
        frame = self._turn({"content": _ANSWER}, _THINKING).partition(_ANSWER)[0].strip()
        between = between.strip()
        if not (frame and between.endswith(frame) and between != frame):
            return ReplyFormat(self._markers, Span(before.strip(), between))
        reasoning = Span(before.strip(), between.removesuffix(frame).rstrip())
        return ReplyFormat(self._markers, reasoning, Span(frame, self._before_end(after, strips_usual=False).strip()))

    def _turn(self, message: dict[str, Any], variables: dict[str, Any], keeps_last_tag: bool = False) -> str:
        """What the model would write after the prompt. With `keeps_last_tag`, a thought that the prompt opens too."""
        render = self._evidence.render
        prompt = render([_asking()], variables)
        whole = render([_asking(), {"role": "assistant", **message}], variables | {"add_generation_prompt": False})
        prompt_units, units = (_UNIT.findall(self._marked(text.rpartition(_QUESTION)[2])) for text in (prompt, whole))
        shared = shared_length(prompt_units, units)
        if keeps_last_tag and "".join(units[shared:]).lstrip().startswith(_THOUGHT):
            shared = next((index for index in reversed(range(shared)) if units[index].strip()), 0)
        return "".join(units[shared:])

    def _before_end(self, turn: str, strips_usual: bool = True) -> str:
        ends = {mark for token, mark in self._markers.marks.items() if token in self._evidence.end_tokens}
        before = "".join(takewhile(lambda character: character not in ends, turn))
        return turn.removesuffix(self._end_of_turn) if before == turn and strips_usual else before

    def _span(self, span: Span) -> Span:
        return Span(self._marked(span.open), self._marked(span.close))


def _asking() -> dict[str, Any]:
    return {"role": "user", "content": _QUESTION}


def _calling(calls: Sequence[Call]) -> dict[str, Any]:
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"tool_calls": [{"id": CALL_ID, "type": "function", "function": function} for function in functions]}
