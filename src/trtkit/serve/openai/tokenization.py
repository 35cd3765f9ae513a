"""/tokenize and /detokenize, as in vLLM."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

from trtkit.errors import ContextLengthError
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.text.prompts import token_ids
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.limits import MAX_TOKENIZED
from trtkit.serve.openai.chat import ChatOptions
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.json_text import Json
from trtkit.serve.openai.strict import JsonBody


class TokenizeBody(JsonBody, ChatOptions):
    prompt: str | None = None
    messages: list[Any] | None = None
    return_token_strs: bool = False


class DetokenizeBody(JsonBody):
    counted_marks: ClassVar[bytes] = b"[{:"

    tokens: Any


class Tokenization:
    """It goes beyond the engine's length, since clients count tokens to learn how much they must cut."""

    def __init__(self, engine: BaseEngine, tokenizer: Tokenizer) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self._limit = max(MAX_TOKENIZED, engine.max_length)

    def tokenize(self, body: TokenizeBody) -> Json:
        if (body.prompt is None) == (body.messages is None):
            raise ApiError(400, "Give either prompt or messages.", param="prompt")
        prompt = {"prompt": body.prompt, "messages": body.messages, **body.chat_options()}
        try:
            tokens = token_ids(prompt, self._tokenizer, self._limit)
        except ContextLengthError:
            raise self._too_long() from None
        if len(tokens) > self._limit:
            raise self._too_long()
        spellings = [self._spellings[token] for token in tokens] if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self._engine.max_length,
            "tokens": tokens,
            "token_strs": spellings,
        }

    def detokenize(self, body: DetokenizeBody) -> Json:
        tokens, size = body.tokens, max(self._engine.vocab_size, self._tokenizer.size)
        if isinstance(tokens, list) and len(tokens) > self._limit:
            raise self._too_long()
        if not (isinstance(tokens, list) and all(type(token) is int and 0 <= token < size for token in tokens)):
            raise ApiError(400, f"tokens must be a list of token ids, from 0 to {size - 1}.", param="tokens")
        return {"prompt": self._tokenizer.decode(tokens)}

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return self._tokenizer.spellings()

    def _too_long(self) -> ApiError:
        return ApiError(
            400, f"The text has over {self._limit:,} tokens, which is this route's limit. Send it in parts."
        )
