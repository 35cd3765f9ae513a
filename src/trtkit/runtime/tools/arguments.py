"""Turns a call's arguments into JSON text as they arrive, whichever syntax they are in."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from trtkit.runtime.tools.markers import ending
from trtkit.runtime.tools.parameters import Tool
from trtkit.runtime.tools.reader import Reader, Reading, Unreadable, exactly
from trtkit.runtime.tools.reply_format import TaggedArguments

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPES = {"\\'": "'", "\\x": "\\u00"}
_TYPES = {bool: "boolean", int: "integer", float: "number", dict: "object", list: "array", type(None): "null"}


class ArgumentReader:
    def __init__(self, reader: Reader, tags: TaggedArguments | None, emit: Callable[[str], object]) -> None:
        self._reader, self._tags, self._emit = reader, tags, emit

    def tagged(self, tool: Tool, close: str) -> Reading[None]:
        """From the first key to the end of `close`."""
        reader, tags = self._reader, self._tags
        assert tags
        followers = (tags.between, close)
        infixes = [tags.before_value] if tags.quote else list(dict.fromkeys([tags.before_value, tags.before_text]))
        before_key = "{"
        while True:
            key = yield from reader.word(exactly(tags.before_value[0]))
            infix = yield from reader.expect(list(map(exactly, infixes)))
            self._emit(f"{before_key}{_quoted(key)}: ")
            types = tool.types_of(key)
            if len(infixes) > 1:  # the model says itself whether it is a string
                types = {"string"} if infix else set()
            if tags.quote or "string" not in types:
                yield from self.value()
            else:
                yield from self._unquoted(followers, types)
            if (yield from reader.expect([_spaced(literal, literal.lstrip()) for literal in followers])):
                self._emit("}")
                return
            before_key = ", "

    def value(self) -> Reading[None]:
        """JSON, a Python literal, or Gemma's form of either."""
        reader, emit = self._reader, self._emit
        raw_quote, bare_keys = (self._tags.raw_quote, self._tags.bare_keys) if self._tags else ("", False)
        open_brackets: list[str] = []
        is_key = False
        while True:
            first = yield from reader.peek()
            if first in "{[,: ]}":
                if first in "{[":
                    open_brackets.append(first)
                elif not open_brackets:
                    raise Unreadable
                elif first in "]}":
                    open_brackets.pop()
                if first != " ":
                    is_key = first in "{," and open_brackets[-1] == "{"
                emit(reader.take(1))
            elif is_key and bare_keys:
                emit(_quoted((yield from reader.word(":"))))
            elif first == raw_quote[:1]:
                yield from reader.expect([exactly(raw_quote)])
                yield from self._raw_string(exactly(raw_quote))
                yield from reader.expect([exactly(raw_quote)])
            elif first in "\"'":
                yield from self._escaped_string(reader.take(1))
            elif word := (yield from reader.word(r"[^\w.+-]")):
                emit(_PYTHON_CONSTANTS.get(word, word))
            else:
                raise Unreadable
            if not open_brackets:
                return

    def _escaped_string(self, quote: str) -> Reading[None]:
        self._emit('"')
        while True:
            yield from self._reader.until(rf"[{quote}\\]", self._emit if quote == '"' else self._emit_text)
            if (yield from self._reader.peek()) == quote:
                self._reader.take(1)
                self._emit('"')
                return
            yield from self._reader.peek(2)
            escape = self._reader.take(2)
            self._emit(_PYTHON_ESCAPES.get(escape, escape))

    def _raw_string(self, end_pattern: str) -> Reading[None]:
        self._emit('"')
        if not (yield from self._reader.until(end_pattern, self._emit_text)):
            raise Unreadable
        self._emit('"')

    def _unquoted(self, followers: Sequence[str], types: set[str]) -> Reading[None]:
        """Where the schema allows a string and more, text that reads as one of the others is taken for that."""
        end_pattern = "|".join(_spaced(literal, ending(literal)) for literal in followers)
        wrapper = self._tags and self._tags.wrapper
        if wrapper and (yield from self._reader.one_of([exactly(wrapper.open)])) is not None:
            yield from self._raw_string(f"(?:{exactly(wrapper.close)})?(?:{end_pattern})")
            yield from self._reader.one_of([exactly(wrapper.close)])
            return
        if types == {"string"}:
            yield from self._raw_string(end_pattern)
            return
        text = yield from self._reader.word(end_pattern)
        parts: list[str] = []
        whole = Reader(text, has_ended=True)
        with suppress(Unreadable, ValueError, RecursionError):
            next(ArgumentReader(whole, self._tags, parts.append).value(), None)
            kind = _TYPES.get(type(json.loads("".join(parts), parse_constant=str)))
            if not whole.text and (kind in types or (kind == "integer" and "number" in types)):
                self._emit("".join(parts))
                return
        self._emit(_quoted(text))

    def _emit_text(self, text: str) -> None:
        self._emit(_quoted(text)[1:-1])


def _spaced(literal: str, core: str) -> str:
    """A model may leave out the line break between a value and its closing tag."""
    space = literal[: len(literal) - len(literal.lstrip())]
    return f"(?:{exactly(space)})?{exactly(core)}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
