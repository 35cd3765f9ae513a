"""The JSON of one call's answer, whole or as the events of a stream."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from pydantic_core import to_json

from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.call import ClientCall, ReplyDelta, ScoredPrompt
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.json_text import Json, finite, json_parts, obfuscated, spelled
from trtkit.serve.openai.strict import StreamOptions

Columns = dict[str, Iterator[Any]]  # the lists of a choice's log-probabilities, each with an entry for every token

CHUNK_TOKENS = 64  # at most, so that making one keeps nobody waiting


class Answer(ABC):
    call: ClientCall

    @abstractmethod
    def whole(self) -> Iterator[bytes]:
        """The parts of one JSON text."""

    @abstractmethod
    def events(self) -> Iterator[bytes]:
        """The server-sent events for what the replies have gained."""

    @abstractmethod
    def last_events(self, error: ApiError | None) -> Iterator[bytes]: ...


class Part(NamedTuple):
    """What one chunk of a stream adds to a choice."""

    fields: Json
    logprobs: Json | None = None
    tokens: int = 0
    is_last: bool = False  # of its piece


class ChoicesAnswer(Answer):
    """With log-probabilities an answer can run to hundreds of megabytes, so it is made a little at a time."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, call: ClientCall, model: str, tokenizer: Tokenizer, options: StreamOptions, prompt_logprobs: int | None
    ) -> None:
        self.call, self._tokenizer, self._options, self._prompt_top_k = call, tokenizer, options, prompt_logprobs
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if call.streams else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()  # the replies of which something has been sent
        self._tokens = 0  # sent so far

    def whole(self) -> Iterator[bytes]:
        choices = (self._choice(piece, *self._whole_choice(piece), is_last=True) for piece in self.call.take())
        usage = self._usage(self.call.generated_tokens)
        return json_parts(self._head | {"choices": choices, "usage": usage} | self._more_fields())

    def events(self) -> Iterator[bytes]:
        for piece in self.call.take():
            for fields, logprobs, tokens, is_last in self._parts(piece):
                self._tokens += tokens
                self._begun.add(piece.index)
                chunk = self._head | {"choices": [self._choice(piece, fields, logprobs, is_last)]}
                if self._options.include_usage:
                    chunk["usage"] = self._usage(self._tokens) if self._options.continuous_usage_stats else None
                yield _event(obfuscated(chunk) if self._options.include_obfuscation else to_json(chunk))

    def last_events(self, error: ApiError | None) -> Iterator[bytes]:
        if error:
            yield _event(to_json(error.body()))
        elif self._options.include_usage:
            yield _event(to_json(self._head | {"choices": [], "usage": self._usage(self._tokens)}))
        yield _event(b"[DONE]")

    @abstractmethod
    def _whole_choice(self, piece: ReplyDelta) -> tuple[Json, Columns]: ...

    @abstractmethod
    def _parts(self, piece: ReplyDelta) -> Iterator[Part]: ...

    def _more_fields(self) -> Json:
        """Of a whole answer."""
        return {}

    def _runs(self, piece: ReplyDelta, columns: Columns) -> Iterator[tuple[str, Json, int, bool]]:
        """The text of each run of tokens, and then the rest of its `Part`."""
        for start in range(0, len(piece.texts), CHUNK_TOKENS):
            end = start + CHUNK_TOKENS
            text, tokens = "".join(piece.texts[start:end]), len(piece.token_ids[start:end])
            yield text, next_run(columns), tokens, end >= len(piece.texts)

    def _choice(self, piece: ReplyDelta, fields: Json, logprobs: Json | None, is_last: bool) -> Json:
        reason = piece.finish_reason if is_last and piece.finish_reason != "error" else None  # the error itself follows
        return {"index": piece.index, **fields, "logprobs": logprobs or None, "finish_reason": reason}

    def _prompt_logprobs(self, prompt: ScoredPrompt) -> Iterator[Json | None]:
        """In vLLM's form. The rank of a prompt's own token is known only if it is among the likeliest."""
        yield None
        for token, found in zip(prompt.token_ids[1:], prompt.logprobs, strict=True):
            ranks = {other: rank for rank, other in enumerate(islice(found.top, self._prompt_top_k), 1)}
            yield {
                str(other): {"logprob": finite(logprob), "rank": ranks.get(other), "decoded_token": self._spell(other)}
                for other, logprob in ({token: found.chosen} | {other: found.top[other] for other in ranks}).items()
            }

    def _spell(self, token: int) -> str:
        return spelled(self._tokenizer.piece_bytes(token))

    def _usage(self, generated: int) -> Json:
        prompt, reasoning = self.call.prompt_tokens, min(self.call.reasoning_tokens, generated)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self.call.cached_tokens},
            **({"completion_tokens_details": {"reasoning_tokens": reasoning}} if reasoning else {}),
        }


def next_run(columns: Columns) -> Json:
    return {name: list(islice(column, CHUNK_TOKENS)) for name, column in columns.items()}


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
