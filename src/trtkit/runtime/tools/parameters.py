"""A tool's JSON schema, made ready for a grammar, and taken apart for the syntaxes that llguidance does not know."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sized
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from trtkit.runtime.text.prompts import ChatOptionError

Schema = Mapping[str, Any]
ANYTHING: Schema = {}

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_ALL_TYPES = ("string", "number", "boolean", "null", "object", "array")
_ANNOTATIONS = frozenset(
    [
        "title",
        "description",
        "default",
        "examples",
        "deprecated",
        "readOnly",
        "writeOnly",
        "$comment",
        "$schema",
        "$id",
        "$defs",
        "definitions",
    ]
)
_VALUE_KEYWORDS = ("const", "enum", "default", "examples")
_KEYED_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # lookarounds, back-references and word boundaries
_MAX_STEPS = 200_000


class Tool:
    """One that is not `strict` is held to as much of its schema as can be enforced."""

    def __init__(self, name: str, parameters: Schema | None, is_strict: bool, sorts_keys: bool) -> None:
        self.name, self.is_strict, self._sorts_keys = name, is_strict, sorts_keys
        self._given = parameters or {"properties": {}}
        self._branches: dict[int, tuple[Any, list[Schema]]] = {}
        self._steps = 0
        self.branches(None)  # now, so that `types_of` meets no limit in mid-reply

    @cached_property
    def schema(self) -> Schema:
        """A function takes no arguments but those that it lists, unless it says so."""
        schema = {"type": "object", **self._prepared(self._given)}
        if schema["type"] != "object":
            raise self.unfit('its "type" must be "object"')
        is_open = schema.keys() & {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
        if "properties" in schema and not is_open and set(self.required(schema)) <= self.properties(schema).keys():
            schema["additionalProperties"] = False
        return schema

    def types_of(self, key: str) -> set[str]:
        """Those that an argument may have."""
        schemas = [
            self.properties(root).get(key, root.get("additionalProperties")) for root in self.branches(self.schema)
        ]
        return {branch["type"] for schema in schemas for branch in self.branches(schema)}

    def branches(self, schema: Any) -> list[Schema]:
        """The alternatives of a schema, each with one `type`, perhaps a `const`, and no reference at its top."""
        if id(schema) not in self._branches:
            found, waiting = list[Schema](), [] if schema is False else [self._checked(schema)]
            while waiting:
                branch = waiting.pop()
                if (simpler := self._simpler(branch)) is None:
                    found.append(branch)
                else:
                    waiting += reversed(simpler)
            self._branches[id(schema)] = (schema, found)  # kept, so that no other object takes its id
        return self._branches[id(schema)][1]

    def properties(self, schema: Schema) -> Mapping[str, Any]:
        return self._checked(schema.get("properties"))

    def required(self, schema: Schema) -> list[str]:
        names = self._listed(schema, "required")
        if not all(isinstance(name, str) for name in names):
            raise self.unfit('"required" must list names')
        return names

    def check_enforced(self, schema: Schema, *keywords: str) -> None:
        left = schema.keys() - _ANNOTATIONS - {"type", *keywords}
        if self.is_strict and left:
            raise self.unfit(f'"{min(left):.100}" cannot be enforced in this model\'s syntax. Drop it, or "strict"')

    def unfit(self, reason: str) -> ChatOptionError:
        return ChatOptionError(f"The parameters of {self.name} cannot be used: {reason}.")

    def _simpler(self, schema: Schema) -> list[Schema] | None:
        self._spend(schema)

        def without(keyword: str) -> Schema:
            return {key: value for key, value in schema.items() if key != keyword}

        if "$ref" in schema:
            return [self._merged(without("$ref"), self._resolved(schema["$ref"]))]
        if "allOf" in schema:
            parts = self._listed(schema, "allOf")
            rest = {**schema, "allOf": parts[1:]} if parts[1:] else without("allOf")
            return [self._merged(rest, parts[0] if parts else None)]
        for keyword in ("anyOf",) if self.is_strict else ("anyOf", "oneOf"):
            if keyword in schema:
                return [
                    self._merged(without(keyword), part) for part in self._listed(schema, keyword) if part is not False
                ]
        if "enum" in schema:
            return [{"const": value} for value in self._listed(schema, "enum")]
        if "const" in schema:
            whole = {"type": _JSON_TYPES.get(type(schema["const"]), "null"), "const": schema["const"]}
            return None if whole == schema else [whole]
        if isinstance(schema.get("type"), str):
            return None
        return [
            self._merged(without("type"), {"type": str(kind)}) for kind in self._listed(schema, "type") or _ALL_TYPES
        ]

    def _merged(self, schema: Schema, part: Any) -> Schema:
        merged = {**schema, **(part := self._checked(part))}
        for keyword in (schema.keys() & part.keys()) - _ANNOTATIONS:
            if keyword == "required":
                merged[keyword] = self.required(schema) + self.required(part)
            elif keyword == "allOf":
                merged[keyword] = self._listed(schema, keyword) + self._listed(part, keyword)
            elif keyword == "properties":
                merged[keyword] = {**self.properties(schema), **self.properties(part)}
            elif schema[keyword] != part[keyword]:
                self.check_enforced({keyword: None})
        self._spend(merged)
        return merged

    def _spend(self, schema: Schema) -> None:
        """References can make a small schema unfold without bound, and this work is not done in a worker."""
        parts = (schema.get(keyword) for keyword in ("properties", "required", "allOf"))
        self._steps += 1 + len(schema) + sum(len(part) for part in parts if isinstance(part, Sized))
        if self._steps > _MAX_STEPS:
            raise self.unfit(f"it unfolds into over {_MAX_STEPS:,} parts, or refers to itself without end")

    def _resolved(self, reference: Any) -> Any:
        target: Any = self.schema
        try:
            root, *path = reference.split("/")
            for step in path:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (AttributeError, LookupError, TypeError, ValueError):
            root = None
        if root != "#":
            raise self.unfit(f"the $ref {reference!r:.100} leads to no part of it")
        return target

    def _prepared(self, value: Any, has_names: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._prepared, value))
        if not isinstance(value, Mapping):
            return value
        if has_names:
            return {
                name: self._prepared(value[name])
                for name in (sorted(value, key=str.lower) if self._sorts_keys else value)
            }
        return {
            key: item if key in _VALUE_KEYWORDS else self._prepared(item, key in _KEYED_BY_NAME)
            for key, item in value.items()
            if self.is_strict or key != "pattern" or not _BEYOND_REGULAR.search(str(item))
        }

    def _checked(self, schema: Any) -> Schema:
        if schema is None or schema is True:
            return ANYTHING
        if not isinstance(schema, Mapping):
            raise self.unfit(f"{schema!r:.100} stands where an object should")
        return schema

    def _listed(self, schema: Schema, keyword: str) -> list[Any]:
        if not isinstance(values := schema.get(keyword, []), list | tuple):
            raise self.unfit(f'"{keyword}" must be a list')
        return list(values)
