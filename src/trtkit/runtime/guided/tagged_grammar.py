"""The grammar of a tool's arguments in a syntax other than JSON. Numbers and JSON strings are left to llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from trtkit.runtime.guided.lark import ANY_TEXT, Lark, json_options, regex, string, text_without
from trtkit.runtime.guided.schema_text import schema_text
from trtkit.runtime.tools.markers import ending, leading_text
from trtkit.runtime.tools.parameters import ANYTHING, Schema, Tool
from trtkit.runtime.tools.reply_format import TaggedArguments

_CONSTANTS: dict[Any, str] = {True: '"true" | "True"', False: '"false" | "False"', None: '"null" | "None"'}
_FREE_KEY = r"/\w[\w.-]*/"
_PYTHON_TEXT = r"""/(?:[^'\\]|\\[\\'"bfnrt]|\\x[0-9a-f]{2})*/"""
_TEXT_KEYWORDS = ("pattern", "minLength", "maxLength")
_COMMA, _COLON = '"," " "?', '":" " "?'

# Given a key's rule, its schema and whether it is the last, the rule for a member with what follows it.
_Member = Callable[[str, Any, bool], str]


class TaggedGrammar:
    def __init__(self, lark: Lark, tags: TaggedArguments, tool: Tool, prefix: str) -> None:
        """`prefix` begins the names of its own rules."""
        self._lark, self._tags, self._tool, self._prefix = lark, tags, tool, prefix
        self._names: dict[int, str] = {}
        self._waiting: list[Any] = []  # schemas that have a name, and no rule yet

    def after_name(self, before_key: str, close: str) -> str:
        lark, tags, tool = self._lark, self._tags, self._tool

        def member(key: str, schema: Any, is_last: bool) -> str:
            if tags.quote:
                follower = lark.literal(close if is_last else tags.between, tool.name)
                return f"{key} {lark.literal(tags.before_value)} {self._value(schema)} {follower}"
            values = [self._unquoted(branch, close, is_last) for branch in self._branches(schema)]
            return f"{key} {lark.rule(*values)}"

        alternatives = []
        for schema in self._branches(tool.schema):
            if members := self._members(schema, member, key_end=tags.before_value[0]):
                alternatives.append(f"{lark.literal(before_key, tool.name)} {members}")
            if not tool.required(schema):
                alternatives.append(lark.literal(tags.no_arguments, tool.name))
        while self._waiting:  # not by recursion, which a chain of references would exhaust
            schema = self._waiting.pop()
            lark.define(self._names[id(schema)], lark.rule(*map(self._typed, self._branches(schema))))
        return lark.rule(*alternatives)

    def _members(self, schema: Schema, member: _Member, key_end: str | None) -> str | None:
        """One or more, in the schema's order. Without `key_end`, keys are in quotes."""
        lark, tool = self._lark, self._tool
        tool.check_enforced(schema, "properties", "required", "additionalProperties")
        required, others = set(tool.required(schema)), schema.get("additionalProperties")
        properties = {**tool.properties(schema)}
        properties |= {key: others for key in tool.required(schema) if key not in properties}

        def key_rule(key: str) -> str:
            if key_end is None:
                return self._constant_text(key)
            if not re.match(r"[\w$@#-]", key) or key_end in key:
                raise tool.unfit(f"the key {key!r:.100} cannot be written in this model's syntax")
            return string(key)

        rest, may_end = None, True
        if others is not False:
            free = f"{_FREE_KEY} & ~({' | '.join(map(string, properties))})" if properties else _FREE_KEY
            key = lark.lexeme(free if key_end else f'"\\"" ({free}) "\\""')
            rest = lark.rule(f"({member(key, others, False)})* {member(key, others, True)}")
        for name, own in reversed(properties.items()):
            if own is False and name not in required:
                continue
            key = key_rule(name)
            alternatives = [member(key, own, True)] if may_end else []
            if rest:
                alternatives += [f"{member(key, own, False)} {rest}", *([] if name in required else [rest])]
            rest, may_end = lark.rule(*alternatives), may_end and name not in required
        return rest

    def _unquoted(self, schema: Schema, close: str, is_last: bool) -> str:
        """From a key to the end of what follows its value."""
        lark, tags = self._lark, self._tags
        follower = close if is_last else tags.between
        core = follower.lstrip()
        space = f"{string(follower.removesuffix(core))}?" if core != follower else ""
        if schema["type"] != "string":
            value = f"{self._typed(schema)} {space} {lark.literal(core, self._tool.name)}"
            return f"{lark.literal(tags.before_value)} {value}"
        # The string's lexeme would swallow the follower's text, so it has to include it.
        endings = [string(text) for text in map(ending, (tags.between, close)) if text == leading_text(text)]
        text = leading_text(core)
        body = lark.lexeme(f"{text_without(endings, text=self._text(schema))} {space} {string(text)}")
        return f"{lark.literal(tags.before_text)} {body} {lark.literal(core[len(text) :], self._tool.name)}"

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._branches(schema)
            self._names[id(schema)] = f"{self._prefix}_{len(self._names)}"
            self._waiting.append(schema)
        return self._names[id(schema)]

    def _typed(self, schema: Schema) -> str:
        kind = schema["type"]
        if kind == "string":
            return self._quoted(schema)
        if kind in ("boolean", "null"):
            values = [schema["const"]] if "const" in schema else [None] if kind == "null" else [True, False]
            return self._lark.rule(*(_CONSTANTS[value] for value in values))
        if kind == "object":
            return self._object(schema)
        return self._array(schema) if kind == "array" else self._json(schema)

    def _object(self, schema: Schema) -> str:
        if "const" in schema:
            properties = {key: {"const": value} for key, value in schema["const"].items()}
            schema = {"properties": properties, "required": list(properties), "additionalProperties": False}

        def member(key: str, own: Any, is_last: bool) -> str:
            return f"{key} {_COLON} {self._value(own)} {'' if is_last else _COMMA}"

        members = self._members(schema, member, key_end=":" if self._tags.bare_keys else None)
        optional = "" if self._tool.required(schema) else "?"
        return self._lark.rule(f'"{{" {members + optional if members else ""} "}}"')

    def _array(self, schema: Schema) -> str:
        fixed: Sequence[Any] | None = schema.get("prefixItems")
        if "const" in schema:
            fixed = [{"const": value} for value in schema["const"]]
        if isinstance(fixed, list) and ("const" in schema or schema.get("maxItems") == len(fixed)):
            return self._lark.rule(f'"[" {f" {_COMMA} ".join(map(self._value, fixed))} "]"')
        self._tool.check_enforced(schema, "items", "minItems", "maxItems")
        least, most = self._count(schema, "minItems") or 0, self._count(schema, "maxItems")
        items = schema.get("items")
        if most == 0 or (items is False and not fixed):
            return self._lark.rule('"[" "]"')
        item = self._value(ANYTHING if fixed or isinstance(items, list) else items)
        more = "" if most == 1 else f"({_COMMA} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return self._lark.rule(f'"[" ({item} {more}){"" if least else "?"} "]"')

    def _quoted(self, schema: Schema) -> str:
        lark, quote = self._lark, self._tags.raw_quote
        if quote:
            if quote != leading_text(quote):
                body = lark.lexeme(self._text(schema))
                return lark.rule(f"{lark.literal(quote)} {body} {lark.literal(quote)}")
            return lark.lexeme(
                f"{string(quote)} {text_without([string(quote)], text=self._text(schema))} {string(quote)}"
            )
        if "const" in schema:
            return self._constant_text(schema["const"])
        if not self._tags.python_strings or (self._tool.is_strict and "format" in schema):
            return self._json(schema)
        is_limited = schema.keys() & set(_TEXT_KEYWORDS)
        text = rf"({self._text(schema)}) & /[^'\\]*/" if is_limited else _PYTHON_TEXT
        return lark.rule(self._json(schema), lark.lexeme(f'"\'" ({text}) "\'"'))

    def _constant_text(self, text: str) -> str:
        forms = [json.dumps(text, ensure_ascii=False)]
        if self._tags.python_strings and "'" not in text and "\\" not in forms[0]:
            forms.append(f"'{text}'")
        return self._lark.rule(*map(string, forms))

    def _text(self, schema: Schema) -> str:
        """Part of a lexeme, for a string in which nothing is escaped."""
        if "const" in schema:
            return string(schema["const"])
        self._tool.check_enforced(schema, *_TEXT_KEYWORDS)
        least, most = self._count(schema, "minLength") or 0, self._count(schema, "maxLength")
        text = ANY_TEXT if not least and most is None else f"/(?s:.{{{least},{'' if most is None else most}}})/"
        if pattern := str(schema.get("pattern") or ""):  # which may match anywhere, unless it says otherwise
            before, after = ("" if is_tied else ANY_TEXT for is_tied in (pattern[0] == "^", pattern[-1] == "$"))
            text += f" & ({before} {regex(pattern)} {after})"
        return text

    def _json(self, schema: Schema) -> str:
        own = {key: value for key, value in schema.items() if key not in ("description", "title", "$defs")}
        options = {"x-guidance": json_options(is_strict=self._tool.is_strict)}
        return self._lark.json(schema_text(own | options, f"schema of {self._tool.name}"))

    def _branches(self, schema: Any) -> list[Schema]:
        if not (branches := self._tool.branches(schema)):
            raise self._tool.unfit("a part of it allows no value")
        return branches

    def _count(self, schema: Schema, keyword: str) -> int | None:
        if (count := schema.get(keyword)) is not None and not (isinstance(count, int) and count >= 0):
            raise self._tool.unfit(f'"{keyword}" must be a whole number')
        return count
