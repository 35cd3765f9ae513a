"""Formats that a model describes instead of showing: in its `response_template`, or in the words of its prompt.

Each becomes a function that writes calls, from which the syntax is found as it is from a chat template.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import regex

from trtkit.runtime.text.messages import REASONING_KEYS
from trtkit.runtime.tools.reply_format import Call, CallWriter, Span

_LIST_IN_WORDS = re.compile(r"(<[^<>\s]+>) followed by a JSON list")  # Granite
_TAGS_IN_WORDS = re.compile(r'(<(\w+)>\s*)\{"name": [^\n]*"arguments": [^\n]*\}(\s*</\2>)')  # Hermes
_REGEX_PART = re.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\((?:\?P?<\w+>|\?<?[=!]|\?[a-z]*:)?|(?:[*+?]|\{[\d,]+\})[?+]?|.", re.DOTALL
)
_ESCAPED = {r"\s": " ", r"\n": "\n", r"\t": "\t", r"\b": "", r"\A": "", r"\Z": "", "^": "", "$": ""}
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError, TimeoutError, regex.error)
_MATCH_SECONDS = 0.5


def writer_in_words(prompt: str) -> CallWriter | None:
    """For a template that tells the model how to call, and does not render calls."""
    if listed := _LIST_IN_WORDS.search(prompt):
        return lambda calls: listed[1] + _json([_object(call) for call in calls])
    if tagged := _TAGS_IN_WORDS.search(prompt):
        return lambda calls: "\n".join(tagged[1] + _json(_object(call)) + tagged[3] for call in calls)
    return None


class ResponseTemplate:
    """transformers' description of a reply, as regular expressions. What is not understood in it counts as absent."""

    def __init__(self, spec: Any) -> None:
        self.reasoning: Span | None = None
        self.content_open = ""
        self.write_calls: CallWriter | None = None
        with suppress(*_MALFORMED):
            if spec.get("version", 1) == 1:
                self._calls = spec["fields"].get("tool_calls")
                self._read_spans(spec)
                if self._calls and self._write([("trial", {"key": "value"})]):
                    self.write_calls = self._write

    def opens_calls_in(self, text: str) -> bool:
        with suppress(*_MALFORMED):
            if pattern := self._calls.get("open_pattern"):
                return regex.search(pattern, text, regex.DOTALL, timeout=_MATCH_SECONDS) is not None
            return _anchor(self._calls, "open") in text
        return False

    def _read_spans(self, spec: Mapping[str, Any]) -> None:
        fields = spec["fields"]
        self.content_open = _anchor(fields.get("content") or {}, "open").strip()
        field: Mapping[str, Any] = next((fields[key] for key in REASONING_KEYS if key in fields), {})
        if close := _anchor(field, "close").strip():
            opening = _anchor(field, "open").strip() or close.replace("/", "")
            self.reasoning = Span(opening, close + (_anchor(spec, "start_anchor") if self.content_open else ""))

    def _write(self, calls: Sequence[Call]) -> str:
        field = self._calls
        if field.get("content") == "python-call-list":
            body = ", ".join(f"{name}({', '.join(f'{k}={_json(v)}' for k, v in own.items())})" for name, own in calls)
            return f"{_anchor(field, 'open')}[{body}]{_anchor(field, 'close')}"
        if field.get("transform_each"):
            return (
                _anchor(field, "open") + self._body([self._content(call) for call in calls]) + _anchor(field, "close")
            )
        return "".join(
            _anchor(field, "open", name=call[0]) + self._body(self._content(call)) + _anchor(field, "close")
            for call in (calls if field.get("repeats") else calls[:1])
        )

    def _content(self, call: Call) -> Mapping[str, Any]:
        """What the field's transform would turn into this call."""
        transform = self._calls.get("transform") or "{content}"
        function = transform.get("function", transform) if isinstance(transform, Mapping) else transform
        if isinstance(function, str):
            return _object(call)
        if function["arguments"] == "{content}":
            return call[1]
        keys = (function[part].strip("{}").removeprefix("content.") for part in ("name", "arguments"))
        return dict(zip(keys, call, strict=True))

    def _body(self, value: Any) -> str:
        options = self._calls.get("content_args") or {}
        if self._calls["content"] == "xml-inline":
            texts = {key: item if isinstance(item, str) else _json(item) for key, item in value.items()}
            pattern = options["tag_pattern"].replace(r"\s*", r"\n")  # or a model's line break would join the value
            return "".join(_example(pattern, key=key, value=text) for key, text in texts.items())
        if self._calls["content"] != "json":
            raise ValueError
        if not options.get("string_delims"):
            return _json(value)
        return _in_dialect(value, options["string_delims"][0], bool(options.get("unquoted_keys")))


def _in_dialect(value: Any, quotes: Sequence[str], bare_keys: bool) -> str:
    if isinstance(value, Mapping):
        items = (f"{k if bare_keys else _json(k)}:{_in_dialect(v, quotes, bare_keys)}" for k, v in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_in_dialect(item, quotes, bare_keys) for item in value) + "]"
    return quotes[0] + value + quotes[1] if isinstance(value, str) else _json(value)


def _anchor(field: Mapping[str, Any], which: str, **groups: str) -> str:
    literal = field.get(which) or _example(field.get(f"{which}_pattern") or "", **groups)
    return str(literal[0] if isinstance(literal, list) else literal)


def _example(pattern: str, **groups: str) -> str:
    """A short text that matches, with the given text in each named group."""
    parts = deque(_REGEX_PART.findall(pattern))

    def first_alternative() -> str:
        alternatives: list[list[str]] = [[]]
        while parts and (part := parts.popleft()) != ")":
            if part == "|":
                alternatives.append([])
            elif part[0] in "*?" or part.startswith("{0"):
                alternatives[-1].pop()
            elif part[0] == "(":
                inside, name = first_alternative(), part.removeprefix("(?").removeprefix("P").strip("<>")
                alternatives[-1].append("" if part[-1] in "=!" else groups.get(name, inside))
            elif part[0] != "+" and not re.match(r"\{[\d,]", part):
                alternatives[-1].append(_ESCAPED.get(part, part[-1]))
        return "".join(alternatives[0])

    return first_alternative()


def _object(call: Call) -> dict[str, Any]:
    return {"name": call[0], "arguments": call[1]}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
