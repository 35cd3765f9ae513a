"""The grammar of a whole reply: its reasoning, its content and its tool calls."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from trtkit.runtime.guided.lark import ANY_TEXT, Lark, json_options, regex, string, text_without
from trtkit.runtime.guided.schema_text import SCHEMA, schema_text
from trtkit.runtime.guided.tagged_grammar import TaggedGrammar
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.tools.markers import MAX_SPACE, leading_text, split_trigger
from trtkit.runtime.tools.parameters import Tool
from trtkit.runtime.tools.plan import ReplyPlan
from trtkit.runtime.tools.reply_format import CallSyntax

_SPACE = f"/[ \\n]{{1,{MAX_SPACE}}}/?"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)
_SUBJECTS = {"json_schema": SCHEMA, "regex": "regex", "choices": "list of choices"}


def subject_of(params: SamplingParams, plan: ReplyPlan | None) -> str:
    """What a refusal of the grammar blames."""
    subjects = ["schema of a tool"] if plan and plan.tools else []
    return " or the ".join(subjects + ([_SUBJECTS[params.guide]] if params.guide else [])) or "tool_choice"


def reply_grammar(params: SamplingParams, plan: ReplyPlan | None, end_tokens: Sequence[int] = ()) -> str:
    lark = Lark(plan.format.markers.token_ids if plan else {})
    value = _value(lark, params)
    if plan is None:
        return lark.text(value)
    # TensorRT-LLM's matcher knows one end token, and would keep a model from ending free text with another.
    ends = f" <[{','.join(map(str, end_tokens))}]>?" if len(end_tokens) > 1 else ""
    return lark.text(_ReplyGrammar(lark, plan, value).start() + ends)


def _value(lark: Lark, params: SamplingParams) -> str:
    """Empty where the content is free."""
    if (schema := params.json_schema) is not None:
        own = schema.get("x-guidance")
        return lark.json(
            schema_text({**schema, "x-guidance": json_options() | dict(own if isinstance(own, Mapping) else {})})
        )
    if params.guide:
        schema_text({"": params.regex or params.choices}, _SUBJECTS[params.guide])  # for its limit
    if params.regex is not None:
        return lark.lexeme(regex(params.regex))
    return lark.lexeme(" | ".join(map(string, params.choices))) if params.choices else ""


class _ReplyGrammar:
    def __init__(self, lark: Lark, plan: ReplyPlan, value: str) -> None:
        self._lark, self._plan, self._format, self._value = lark, plan, plan.format, value
        self._arguments: dict[tuple[str, object], str] = {}
        # What follows the opening of each syntax.
        self._calls = {syntax: self._after_opening(syntax) for syntax in plan.format.calls if plan.tools}

    def start(self) -> str:
        span, stage = self._format.reasoning, self._plan.stage
        if stage == "content":
            return self._direct_calls() if self._plan.must_call else self._content(())
        if span is None or stage == "answer":
            return self._answer()
        after_thought = f"{self._through(span.close)} {self._answer(follows_thought=True)}"
        if stage == "reasoning":
            return after_thought
        return self._lark.rule(f"{self._at_start(span.open)} {after_thought}", self._answer(not_starting=[span.open]))

    def _answer(self, not_starting: Sequence[str] = (), follows_thought: bool = False) -> str:
        lark, found = self._lark, self._format
        if self._plan.must_call:
            return self._direct_calls()
        alternatives = [self._direct_calls()] if self._calls and (self._value or found.content) else []
        if found.content and found.reasoning:
            content = f"{_SPACE} {lark.literal(found.content.open)} {self._content(())}"
            answer = lark.rule(*alternatives, content)
            if not found.preamble or self._value:
                return answer
            return lark.rule(
                answer, f"{_SPACE} {lark.literal(found.preamble)} {self._through(found.reasoning.close)} {answer}"
            )
        if self._value:
            return lark.rule(*alternatives, f"/\\n{{1,2}}/? {self._value}" if follows_thought else self._value)
        bare = [syntax for syntax in found.calls if syntax.is_bare]
        alternatives += [f"{self._at_start(syntax.opening)} {self._calls[syntax]}" for syntax in bare if self._calls]
        return lark.rule(*alternatives, self._content([*not_starting, *(syntax.opening for syntax in bare)]))

    def _content(self, not_starting: Sequence[str]) -> str:
        """With the calls that may follow it."""
        lark, found = self._lark, self._format
        if found.content and found.reasoning:
            close = f"{lark.literal(found.content.close)}?" if found.content.close else ""
            if self._value:
                return f"{self._value} {close}"
            last = f"{self._text([found.reasoning.close], ())}? {close}"
            more = [f"{self._through(found.reasoning.close)} {self._direct_calls()}"] if self._calls else []
            return lark.rule(last, *more)
        if self._value:
            return self._value
        openings = [syntax.opening for syntax in found.unanchored_calls]
        with_calls = [
            f"{self._through(syntax.opening, openings, not_starting)} {self._calls[syntax]}"
            for syntax in found.unanchored_calls
            if self._calls
        ]
        return lark.rule(f"{self._text(openings, not_starting)}?", *with_calls)

    def _text(self, not_holding: Sequence[str], not_starting: Sequence[str], then: str = "") -> str:
        """Free text. It can hold no control token, so only the literals that have none need to be ruled out."""
        triggers = [split_trigger(literal)[1] for literal in not_holding]
        inside = [string(trigger) for trigger in triggers if trigger == leading_text(trigger)]
        at_start = [f"{_SPACE} {string(literal)}" for literal in not_starting if literal == leading_text(literal)]
        body = text_without(inside, at_start, ANY_TEXT if then else "/(?s:.+)/")
        return self._lark.lexeme(f"{body} {string(then)}" if then else body)

    def _through(self, literal: str, not_holding: Sequence[str] = (), not_starting: Sequence[str] = ()) -> str:
        """Free text, and then the literal."""
        _, trigger, rest = split_trigger(literal)
        if trigger == leading_text(trigger):
            return f"{self._text([literal, *not_holding], not_starting, then=trigger)} {self._lark.literal(rest)}"
        return f"{self._text(not_holding, not_starting)}? {self._lark.literal(trigger + rest)}"

    def _at_start(self, literal: str) -> str:
        """Beside free text, it has to begin with a lexeme that lasts as long as that text's."""
        if self._value or self._plan.must_call or self._format.content or not (text := leading_text(literal)):
            return f"{_SPACE} {self._lark.literal(literal)}"
        return f"{self._lark.lexeme(f'{_SPACE} {string(text)}')} {self._lark.literal(literal[len(text) :])}"

    def _direct_calls(self) -> str:
        alternatives = []
        for syntax, rest in self._calls.items():
            if not (syntax.is_bare and self._value):
                alternatives.append(f"{_SPACE} {self._lark.literal(syntax.opening)} {rest}")
                continue
            for tool in self._plan.tools.values():  # in the lexemes of JSON, which the content may begin with too
                head = " ".join(map(string, _JSON_LEXEME.findall(syntax.opening + tool.name + syntax.after_name[0])))
                end = self._lark.literal(syntax.close[0] + syntax.closing, tool.name)
                alternatives.append(f"{_SPACE} {head} {self._json_arguments(syntax, tool)} {end}")
        return self._lark.rule(*alternatives)

    def _after_opening(self, syntax: CallSyntax) -> str:
        lark = self._lark
        call = lark.rule(
            *(f"{string(name)} {self._after_name(syntax, tool)}" for name, tool in self._plan.tools.items())
        )
        more = f"({lark.literal(syntax.separator)} {call})*" if syntax.separator and self._plan.is_parallel else ""
        return lark.rule(f"{call} {more} {lark.literal(syntax.closing)}")

    def _after_name(self, syntax: CallSyntax, tool: Tool) -> str:
        lark = self._lark
        if not syntax.tags:
            before, after = (
                lark.rule(*(lark.literal(literal, tool.name) for literal in literals))
                for literals in (syntax.after_name, syntax.close)
            )
            return f"{before} {self._json_arguments(syntax, tool)} {after}"
        if (key := (tool.name, syntax)) not in self._arguments:
            schema_text(tool.schema, f"schema of {tool.name}")  # for its limits
            tagged = TaggedGrammar(lark, syntax.tags, tool, prefix=f"value{len(self._arguments)}")
            self._arguments[key] = tagged.after_name(syntax.after_name[0], syntax.close[0])
        return self._arguments[key]

    def _json_arguments(self, syntax: CallSyntax, tool: Tool) -> str:
        if (key := (tool.name, syntax.is_compact)) not in self._arguments:
            schema = {**tool.schema, "x-guidance": json_options(syntax.is_compact, tool.is_strict)}
            self._arguments[key] = self._lark.json(schema_text(schema, f"schema of {tool.name}"))
        return self._arguments[key]
