"""The ways in which a request holds its reply to a JSON schema, a regex or a list of choices."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.strict import JsonBody, Strict, has_too_many

Guide = tuple[str, Any]  # a field of `SamplingParams`, and its value


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is always enforced
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def guides(self) -> list[Guide]:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                400, 'The type "json_schema" and the field json_schema go together.', param="response_format"
            )
        return [] if self.type == "text" else [schema_guide(self.json_schema and self.json_schema.definition)]


class StructuredOutputs(Strict):
    """vLLM's."""

    definition: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Any = None

    def guides(self) -> list[Guide]:
        any_object = [schema_guide(None)] if self.json_object else []
        return any_object + vllm_guides(self.definition, self.regex, self.choice)


def schema_guide(schema: object) -> Guide:
    """Without a schema, the reply is any object."""
    return "json_schema", {"type": "object"} if schema is None else schema


def vllm_guides(schema: dict[str, Any] | str | None, regex: str | None, choices: object) -> list[Guide]:
    given = {"json_schema": _parsed(schema) if isinstance(schema, str) else schema, "regex": regex, "choices": choices}
    return [(name, value) for name, value in given.items() if value is not None]


def _parsed(schema: str) -> dict[str, Any]:
    try:
        if has_too_many(JsonBody.counted_marks, schema.encode()):
            raise ValueError("it has too many values")
        if not isinstance(parsed := from_json(schema, allow_inf_nan=False), dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise ApiError(400, f"The text of the JSON schema cannot be read: {error}.") from None
    return parsed
