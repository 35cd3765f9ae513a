"""Reads a JSON body. A field that is not declared is refused, since it might have changed the reply."""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from trtkit.serve.limits import MAX_JSON_VALUES
from trtkit.serve.openai.errors import ApiError

# These are for a provider's own records, billing and speed, and change no reply.
_IGNORED = frozenset(
    (
        "access_programs",
        "client_metadata",
        "guided_decoding_backend",
        "max_tool_calls",  # of OpenAI's built-in tools
        "metadata",
        "parallel_tool_calls",  # where there are no tools
        "prediction",
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
        "storage_routing",
        "store",
    )
)
# Features that a route may lack, and the values with which clients say that they do not want them.
_TURNED_OFF: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": ([],),
    "background": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "cache_prompt": (True,),
    "context_management": ([],),
    "documents": ([],),
    "early_stopping": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "n": (1,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}

SomeBody = TypeVar("SomeBody", bound="JsonBody")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's: usage in every chunk
    include_obfuscation: bool | None = None  # pads each chunk, so that its size does not give its text away


class JsonBody(Strict):
    # Each of these, outside a string, stands for one value towards the limit. A body of token ids leaves out the comma.
    counted_marks: ClassVar[bytes] = b"[{,"
    remedies: ClassVar[dict[str, str]] = {}  # for fields that are refused

    model: str | None = None
    request_id: str | None = None

    @classmethod
    def parse(cls: type[SomeBody], text: bytes | bytearray) -> SomeBody:
        known = cls.model_fields
        wanted = {
            name: value
            for name, value in cls._as_object(text).items()
            if value is not None and (name in known or not (name in _IGNORED or value in _TURNED_OFF.get(name, ())))
        }
        if (name := next((name[:100] for name in wanted if name not in known), None)) is not None:
            raise unsupported(name, cls.remedies.get(name, "Leave it out."))
        try:
            return cls.model_validate(wanted)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:100]
            if first["type"] == "extra_forbidden":
                raise unsupported(place, "Leave it out.") from None
            raise ApiError(400, f"{place}: {first['msg']}.", param=place) from None

    @classmethod
    def _as_object(cls, text: bytes | bytearray) -> dict[str, Any]:
        if has_too_many(cls.counted_marks, text):
            raise ApiError(400, f"The body has over {MAX_JSON_VALUES:,} JSON values, apart from token ids.")
        try:
            given = from_json(text, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        return given


def unsupported(name: str, remedy: str) -> ApiError:
    return ApiError(400, f"{name} is not supported. {remedy}", param=name, code="unsupported_parameter")


def has_too_many(marks: bytes, text: bytes | bytearray) -> bool:
    """Asked before parsing, which for a million empty lists would hold up every other thread for most of a second."""
    if len(text) <= MAX_JSON_VALUES:
        return False
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_outside_strings = ~np.logical_xor.accumulate(codes == ord('"'))
    return sum(int(np.count_nonzero(is_outside_strings & (codes == mark))) for mark in marks) > MAX_JSON_VALUES
