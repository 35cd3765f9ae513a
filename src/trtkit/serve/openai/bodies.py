"""The bodies of requests. A field that is not declared here is refused, since it might have changed the reply."""

from __future__ import annotations

from dataclasses import fields
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from trtkit.runtime.params import MAX_LOGPROBS, SamplingParams
from trtkit.runtime.prompts import Prompt
from trtkit.serve.openai.errors import ApiError

# These are for OpenAI's own records and billing, and change no reply.
_IGNORED = frozenset(
    ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
)
# Features that are missing here, and the values with which clients say that they do not want them.
_TURNED_OFF: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "functions": ([],),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
_SAMPLING_NAMES = {field.name for field in fields(SamplingParams)}

SomeBody = TypeVar("SomeBody", bound="Body")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's: usage in every chunk
    include_obfuscation: Literal[False] | None = None


class JsonSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                400, 'The type "json_schema" and the field json_schema go together.', param="response_format"
            )
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Body(_Strict):
    """The ranges of the sampling fields are checked by `SamplingParams`."""

    default_max_tokens: ClassVar[int | None] = None

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Any = None
    n: int | None = None
    # vLLM's and TensorRT-LLM's additions.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Any = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    @classmethod
    def parse(cls: type[SomeBody], text: bytes | bytearray) -> SomeBody:
        try:
            given = from_json(text, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        wanted = {
            name: value
            for name, value in given.items()
            if not (value is None or name in _IGNORED or value in _TURNED_OFF.get(name, ()))
        }
        if unknown := wanted.keys() - cls.model_fields.keys():
            name = min(unknown)[:100]
            raise ApiError(400, f"{name} is not supported. Leave it out.", param=name, code="unsupported_parameter")
        try:
            return cls.model_validate(wanted)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:100]
            raise ApiError(400, f"{place}: {first['msg']}.", param=place) from None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def sampling_params(self) -> SamplingParams:
        given = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_NAMES}
        schema = self.response_format.wanted_schema()
        return SamplingParams(**{"max_tokens": self.default_max_tokens, **given, **self._renamed()}, json_schema=schema)

    def _renamed(self) -> dict[str, Any]:
        """The sampling settings that this kind of body spells in its own way."""
        return {}


class CompletionBody(Body):
    default_max_tokens: ClassVar[int | None] = 16

    prompt: Any
    logprobs: int | None = None

    def prompts(self) -> list[Prompt]:
        is_many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Prompt] = self.prompt if is_many else [self.prompt]
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError(400, "prompt must be text, a list of token ids, or a list of those.", param="prompt")
        return prompts


class ChatBody(Body):
    messages: list[Any]
    chat_template_kwargs: dict[str, Any] | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def prompts(self) -> list[Prompt]:
        # OpenAI's newer name for the system role, which most templates would print as it is, or drop.
        messages = [
            message | {"role": "system"}
            if isinstance(message, dict) and message.get("role") == "developer"
            else message
            for message in self.messages
        ]
        return [{"messages": messages, "chat_template_kwargs": self.chat_template_kwargs}]

    def _renamed(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return {"logprobs": self.top_logprobs if self.logprobs else None, **limit}
