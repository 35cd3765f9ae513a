"""What the bodies of all requests for a reply have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

from pydantic import Field

from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.call import ClientCall
from trtkit.serve.openai.answers import Answer
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.guides import Guide, ResponseFormat, StructuredOutputs, vllm_guides
from trtkit.serve.openai.json_text import Json
from trtkit.serve.openai.strict import JsonBody, StreamOptions
from trtkit.serve.service import check_stops

_SAMPLING_NAMES = {field.name for field in fields(SamplingParams)}


class Body(JsonBody):
    """The ranges of the sampling fields are checked by `SamplingParams`."""

    prompt_field: ClassVar[str]

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: Any = None
    # Requests that differ in any of these share no KV blocks.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = Field(None, min_length=1)
    # vLLM's and TensorRT-LLM's additions.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: Any = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    priority: int = 0
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Any = None

    def prompts(self) -> list[Json]:
        raise NotImplementedError

    def answer(self, call: ClientCall, model: str, tokenizer: Tokenizer, params: SamplingParams) -> Answer:
        raise NotImplementedError

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """`defaults` apply where the body is silent."""
        check_stops(sum(len(stops) for stops in (self.stop, self.stop_token_ids) if isinstance(stops, list)))
        if isinstance(self.stop, dict) or isinstance(self.stop_token_ids, dict):
            raise ApiError(400, "stop and stop_token_ids must be lists.", param="stop")
        if len(guides := self._guides()) > 1:
            raise ApiError(400, "A reply can be held to only one JSON schema, regex or list of choices. Give one.")
        given = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_NAMES}
        return SamplingParams(**{**defaults, **given, **self._renamed(), **dict(guides)})

    def _guides(self) -> list[Guide]:
        structured = self.structured_outputs.guides() if self.structured_outputs else []
        return structured + vllm_guides(self.guided_json, self.guided_regex, self.guided_choice)

    def _renamed(self) -> Json:
        """The sampling settings that this kind of body spells in its own way."""
        return {}


class ChoicesBody(Body):
    """Of a completion or a chat completion, whose answer is a list of choices."""

    max_tokens: int | None = None
    n: int | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    prompt_logprobs: int | None = None

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "A stream has no place for prompt_logprobs. Leave out either.", param="prompt_logprobs")
        return super().sampling_params(defaults)

    def _guides(self) -> list[Guide]:
        return self.response_format.guides() + super()._guides()
