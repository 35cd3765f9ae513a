"""The bodies of requests. A field that is not declared here is refused, since it might have changed the reply."""

from __future__ import annotations

from dataclasses import fields
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from trtkit.runtime.params import MAX_LOGPROBS, SamplingParams
from trtkit.runtime.text.prompts import Prompt
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.limits import MAX_JSON_VALUES
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.reasoning import reasoning_variables
from trtkit.serve.service import check_stops

# These are for OpenAI's own records, billing and speed, and change no reply.
_IGNORED = frozenset(
    (
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "service_tier",
        "store",
    )
)
# Features that are missing here, and the values with which clients say that they do not want them.
_TURNED_OFF: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}
_SAMPLING_NAMES = {field.name for field in fields(SamplingParams)}

SomeBody = TypeVar("SomeBody", bound="Body")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's: usage in every chunk
    include_obfuscation: bool | None = None  # pads each chunk, so that its size does not give its text away


class JsonSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is always enforced
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                400, 'The type "json_schema" and the field json_schema go together.', param="response_format"
            )
        if self.json_schema and self.json_schema.definition is not None:
            return self.json_schema.definition
        return None if self.type == "text" else {"type": "object"}


class Body(_Strict):
    """The ranges of the sampling fields are checked by `SamplingParams`."""

    default_max_tokens: ClassVar[int | None] = None
    prompt_field: ClassVar[str]
    counted_marks: ClassVar[bytes]  # each of which, outside a string, stands for one value towards the limit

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
    # Requests that differ in any of these share no KV blocks.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = Field(None, min_length=1)
    # vLLM's and TensorRT-LLM's additions.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Any = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    priority: int = 0

    @classmethod
    def parse(cls: type[SomeBody], text: bytes | bytearray) -> SomeBody:
        if _has_too_many(cls.counted_marks, text):
            raise ApiError(400, f"The body has over {MAX_JSON_VALUES:,} JSON values, apart from token ids.")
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
        known = cls.model_fields
        if (name := next((name[:100] for name in wanted if name not in known), None)) is not None:
            raise ApiError(400, f"{name} is not supported. Leave it out.", param=name, code="unsupported_parameter")
        try:
            return cls.model_validate(wanted)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:100]
            raise ApiError(400, f"{place}: {first['msg']}.", param=place) from None

    def prompts(self, tokenizer: Tokenizer) -> list[Prompt]:
        raise NotImplementedError

    def sampling_params(self) -> SamplingParams:
        check_stops(sum(len(stops) for stops in (self.stop, self.stop_token_ids) if isinstance(stops, list)))
        if isinstance(self.stop, dict) or isinstance(self.stop_token_ids, dict):
            raise ApiError(400, "stop and stop_token_ids must be lists.", param="stop")
        given = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_NAMES}
        schema = self.response_format.wanted_schema()
        return SamplingParams(**{"max_tokens": self.default_max_tokens, **given, **self._renamed()}, json_schema=schema)

    def _renamed(self) -> dict[str, Any]:
        """The sampling settings that this kind of body spells in its own way."""
        return {}


class CompletionBody(Body):
    default_max_tokens: ClassVar[int | None] = 16
    prompt_field: ClassVar[str] = "prompt"
    counted_marks: ClassVar[bytes] = b"[{:"

    prompt: Any
    logprobs: int | None = None

    def prompts(self, tokenizer: Tokenizer) -> list[Prompt]:
        is_many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Any] = self.prompt if is_many else [self.prompt]
        if len(prompts) > MAX_JSON_VALUES:
            raise ApiError(400, f"The body has over {MAX_JSON_VALUES:,} prompts.", param="prompt")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError(400, "prompt must be text, a list of token ids, or a list of those.", param="prompt")
        return [
            {"prompt": prompt, "add_special_tokens": self.add_special_tokens} if isinstance(prompt, str) else prompt
            for prompt in prompts
        ]


class ChatBody(Body):
    prompt_field: ClassVar[str] = "messages"
    counted_marks: ClassVar[bytes] = b"[{,"

    messages: list[Any]
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def prompts(self, tokenizer: Tokenizer) -> list[Prompt]:
        variables = reasoning_variables(self.reasoning_effort, tokenizer) if self.reasoning_effort else {}
        prompt = {
            "messages": self.messages,
            "chat_template_kwargs": variables | (self.chat_template_kwargs or {}),
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "add_special_tokens": self.add_special_tokens,
        }
        return [prompt]

    def _renamed(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return {"logprobs": self.top_logprobs if self.logprobs else None, **limit}


def _has_too_many(marks: bytes, text: bytes | bytearray) -> bool:
    """Asked before parsing, which for a million empty lists would hold up every other thread for most of a second."""
    if len(text) <= MAX_JSON_VALUES:
        return False
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_outside_strings = ~np.logical_xor.accumulate(codes == ord('"'))
    return sum(int(np.count_nonzero(is_outside_strings & (codes == mark))) for mark in marks) > MAX_JSON_VALUES
