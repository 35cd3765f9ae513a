"""Takes a reply apart into reasoning, content and tool calls, as its marked text arrives."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from trtkit.runtime.outputs import ToolCall
from trtkit.runtime.tools.arguments import ArgumentReader
from trtkit.runtime.tools.markers import MAX_SPACE, NAME, split_trigger
from trtkit.runtime.tools.plan import ReplyPlan, Stage
from trtkit.runtime.tools.reader import Reader, Reading, Unreadable, exactly
from trtkit.runtime.tools.reply_format import CallSyntax

_SPACE = rf"\s{{0,{MAX_SPACE}}}"
# The grammar holds an answer to a call only after these. After a tab, it has let any text through.
_SPACE_BEFORE_CALL = rf"[ \n]{{0,{MAX_SPACE}}}"
_NEVER = "(?!)"


class Parts(NamedTuple):
    """What a reply has gained. Its texts are still marked."""

    reasoning: str
    content: str
    tool_calls: Sequence[ToolCall]


class ReplyParser:
    """It relies on the grammar within calls, and takes any text outside them."""

    def __init__(self, plan: ReplyPlan) -> None:
        self.calls_begun = self.calls_finished = 0
        self._plan, self._format, self._reader = plan, plan.format, Reader()
        self._prose: Literal["reasoning", "content"] | None = None
        self._reasoning = self._content = ""
        self._strips: str | None = ""  # the characters to drop until the part has any other; None for whitespace
        self._calls: list[ToolCall] = []
        self._call, self._arguments = ToolCall(0, "", "", "", True), list[str]()
        self._reading = self._reply()
        next(self._reading, None)

    @property
    def free_part(self) -> Literal["reasoning", "content"] | None:
        """The part that the reply is in, if that may be any text and no marker has begun."""
        return None if self._reader.text.strip() else self._prose

    def push(self, text: str, is_last: bool = False) -> Parts:
        self._reader.text += text
        self._reader.has_ended = is_last
        next(self._reading, None)
        if self._arguments:
            self._report_call(finished=False)
        parts = Parts(self._reasoning, self._content, self._calls or ())
        self._reasoning, self._content, self._calls = "", "", []
        return parts

    def _reply(self) -> Reading[None]:
        with suppress(Unreadable):
            stage: Stage | None = self._plan.stage
            while stage:
                if stage == "reasoning":
                    stage = yield from self._reasoning_part()
                elif stage == "content":
                    stage = yield from self._content_part()
                else:
                    stage = yield from self._next_part(may_reason=stage == "start")
        while True:  # what is left closes the calls
            self._reader.text = ""
            yield

    def _next_part(self, may_reason: bool) -> Reading[Stage | None]:
        found, plan = self._format, self._plan
        stages: dict[str, Stage | None] = {}  # by the pattern that opens each
        if found.reasoning and may_reason:
            stages[exactly(found.reasoning.open)] = "reasoning"
        if found.content:
            stages |= {exactly(literal): "content" for literal in (found.content.open, found.preamble) if literal}
        for syntax in found.calls:
            if not plan.is_guided or (plan.tools and not syntax.is_bare):
                stages[exactly(syntax.opening)] = None
            elif plan.tools:  # JSON content may begin as a bare call does, so it takes a name to tell them apart
                names = "|".join(map(exactly, plan.tools))
                stages[f"{exactly(syntax.opening)}(?:{names}){exactly(syntax.after_name[0])}"] = None
        patterns = [(_SPACE if stage else _SPACE_BEFORE_CALL) + pattern for pattern, stage in stages.items()]
        if (index := (yield from self._reader.one_of(patterns, consumes=False))) is None:
            return "content"
        if stage := list(stages.values())[index]:
            yield from self._reader.expect([patterns[index]])
        else:
            yield from self._tool_calls()
        return stage

    def _reasoning_part(self) -> Reading[Stage | None]:
        assert self._format.reasoning
        self._prose, self._strips = "reasoning", "" if self._plan.continues else None
        has_closed = yield from self._through(self._format.reasoning.close)
        self._strips = "\n"
        return ("start" if self._format.content else "answer") if has_closed else None

    def _content_part(self) -> Reading[Stage | None]:
        found, plan = self._format, self._plan
        if plan.must_call and plan.stage == "content":
            yield from self._tool_calls()
            return None
        self._prose = None if plan.is_guided else "content"
        if found.content and found.reasoning:
            closes = "|".join(_trigger(close) for close in (found.reasoning.close, found.content.close) if close)
            yield from self._reader.until(closes, self._emit)
            if (yield from self._reader.one_of([_trigger(found.reasoning.close)], consumes=False)) is None:
                self._prose = None
                return None
            yield from self._through(found.reasoning.close)
            return "start"
        triggers = [] if plan.is_guided else [_trigger(syntax.opening) for syntax in found.unanchored_calls]
        if (yield from self._reader.until("|".join(triggers) or _NEVER, self._emit)):
            self._prose = None
            yield from self._tool_calls()
        return None

    def _through(self, close: str) -> Reading[bool]:
        """Emits the text before `close`, and skips that."""
        if not (yield from self._reader.until(_trigger(close), self._emit)):
            return False
        self._prose = None
        yield from self._reader.expect([_trigger(close)])
        yield from self._reader.one_of([exactly(split_trigger(close)[2])])
        return True

    def _emit(self, text: str) -> None:
        if self._strips != "" and (text := text.lstrip(self._strips)):
            self._strips = ""
        if self._prose == "reasoning":
            self._reasoning += text
        else:
            self._content += text

    def _tool_calls(self) -> Reading[None]:
        syntaxes = self._format.calls
        openings = [_trigger(syntax.opening) + exactly(split_trigger(syntax.opening)[2]) for syntax in syntaxes]
        syntax = syntaxes[(yield from self._reader.expect(openings))]
        yield from self._one_call(syntax)
        while syntax.separator and (yield from self._reader.one_of([exactly(syntax.separator)])) is not None:
            yield from self._one_call(syntax)

    def _one_call(self, syntax: CallSyntax) -> Reading[None]:
        reader, tags = self._reader, syntax.tags
        followers = [*syntax.after_name, *([tags.no_arguments] if tags else [])]
        name = yield from reader.word("|".join(exactly(literal[0]) for literal in followers))
        follower = yield from reader.expect([exactly(literal.replace(NAME, name)) for literal in followers])
        if name not in self._plan.tools:
            raise Unreadable
        self._call = ToolCall(self.calls_begun, f"call_{secrets.token_hex(12)}", name, "", False)
        self.calls_begun += 1
        self._arguments.append("")

        arguments = ArgumentReader(reader, tags, self._arguments.append)
        closes = [literal.replace(NAME, name) for literal in syntax.close]
        if not tags:
            yield from arguments.value()
            yield from reader.expect(list(map(exactly, closes)))
        elif follower < len(syntax.after_name):
            yield from arguments.tagged(self._plan.tools[name], closes[0])
        else:
            self._arguments.append("{}")
        self.calls_finished += 1
        self._report_call(finished=True)

    def _report_call(self, finished: bool) -> None:
        call = self._call
        self._calls.append(ToolCall(call.index, call.id, call.name, "".join(self._arguments), finished))
        self._arguments.clear()


def _trigger(literal: str) -> str:
    lead, trigger, _ = split_trigger(literal)
    return f"{_SPACE}(?:{exactly(lead)})?{exactly(trigger)}"
