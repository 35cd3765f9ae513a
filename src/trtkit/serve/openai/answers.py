"""The JSON of one call's answer, whole or as the chunks of a stream."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from types import GeneratorType
from typing import Any, ClassVar

from pydantic_core import to_json

from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.call import ClientCall, ReplyDelta
from trtkit.serve.openai.bodies import StreamOptions

Json = dict[str, Any]

_CHUNK_TOKENS = 64  # at most, so that making one keeps nobody waiting
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_PADDED_TO = 64  # bytes, of which an obfuscated chunk's size is a multiple


class Answer(ABC):
    """With log-probabilities an answer can run to hundreds of megabytes, so it is made a little at a time."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: ClientCall, model: str, tokenizer: Tokenizer, options: StreamOptions) -> None:
        self.call, self._tokenizer, self._options = call, tokenizer, options
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if call.streams else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tokens: Counter[int] = Counter()  # sent so far, by reply

    def whole(self) -> Iterator[bytes]:
        """The parts of one JSON text."""
        pieces = self.call.take()
        choices = (self._choice(piece, piece.texts, self._logprobs(piece)) for piece in pieces)
        return _json_parts(self._head | {"choices": choices, "usage": self._usage(self.call.generated_tokens)})

    def chunks(self) -> Iterator[bytes]:
        """The JSON of each, for what the replies have gained."""
        for piece in self.call.take():
            columns = self._logprobs(piece)
            for start in range(0, len(piece.texts), _CHUNK_TOKENS):
                end = start + _CHUNK_TOKENS
                logprobs = {name: list(islice(column, _CHUNK_TOKENS)) for name, column in columns.items()}
                choice = self._choice(piece, piece.texts[start:end], logprobs, is_last=end >= len(piece.texts))
                self._tokens[piece.index] += len(piece.token_ids[start:end])
                chunk = self._head | {"choices": [choice]}
                if self._options.include_usage:
                    chunk["usage"] = self._usage(self._tokens.total()) if self._options.continuous_usage_stats else None
                yield _obfuscated(chunk) if self._options.include_obfuscation else to_json(chunk)

    def last_chunks(self) -> list[bytes]:
        if not self._options.include_usage:
            return []
        return [to_json(self._head | {"choices": [], "usage": self._usage(self._tokens.total())})]

    @abstractmethod
    def _content(self, index: int, text: str) -> Json: ...

    @abstractmethod
    def _columns(self, piece: ReplyDelta) -> dict[str, Iterator[Any]]:
        """The lists of its log-probabilities, each with an entry for every token."""

    def _logprobs(self, piece: ReplyDelta) -> dict[str, Iterator[Any]]:
        return {} if piece.chosen is None else self._columns(piece)

    def _choice(self, piece: ReplyDelta, texts: list[str], logprobs: Json, is_last: bool = True) -> Json:
        reason = piece.finish_reason if is_last and piece.finish_reason != "error" else None  # the error itself follows
        content = self._content(piece.index, "".join(texts))
        return {"index": piece.index, **content, "logprobs": logprobs or None, "finish_reason": reason}

    def _usage(self, generated: int) -> Json:
        prompt = self.call.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self.call.cached_tokens},
        }


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, text: str) -> Json:
        role = {} if self._tokens[index] else {"role": "assistant"}
        return {"delta" if self.call.streams else "message": {**role, "content": text}}

    def _columns(self, piece: ReplyDelta) -> dict[str, Iterator[Any]]:
        return {
            "content": (
                self._entry(token, found.chosen) | {"top_logprobs": [self._entry(*top) for top in found.top.items()]}
                for token, found in piece.logprobs()
            )
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.piece_bytes(token)
        return {"token": _spelled(data), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: ClientCall, model: str, tokenizer: Tokenizer, options: StreamOptions) -> None:
        super().__init__(call, model, tokenizer, options)
        self._characters: Counter[int] = Counter()  # begun so far, by reply

    def _content(self, index: int, text: str) -> Json:
        return {"text": text}

    def _columns(self, piece: ReplyDelta) -> dict[str, Iterator[Any]]:
        return {
            "tokens": (_spelled(self._tokenizer.piece_bytes(token)) for token in piece.token_ids),
            "token_logprobs": (max(logprob, _LEAST_LOGPROB) for logprob in piece.chosen or ()),
            "top_logprobs": (self._top(found.top | {token: found.chosen}) for token, found in piece.logprobs()),
            "text_offset": self._offsets(piece),
        }

    def _top(self, logprobs: dict[int, float]) -> dict[str, float]:
        spell = self._tokenizer.piece_bytes
        return {_spelled(spell(token)): max(logprob, _LEAST_LOGPROB) for token, logprob in logprobs.items()}

    def _offsets(self, piece: ReplyDelta) -> Iterator[int]:
        for token in piece.token_ids:
            offset = self._characters[piece.index]
            if token not in self._tokenizer.special_ids:
                self._characters[piece.index] += sum(byte >> 6 != 0b10 for byte in self._tokenizer.piece_bytes(token))
            yield offset


def _spelled(data: bytes) -> str:
    """Parts of a character are spelled as OpenAI spells them, so that no two of them look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _obfuscated(chunk: Json) -> bytes:
    missing = -len(to_json(chunk | {"obfuscation": ""})) % _PADDED_TO
    return to_json(chunk | {"obfuscation": secrets.token_hex(_PADDED_TO)[:missing]})


def _json_parts(value: Any) -> Iterator[bytes]:
    """A generator becomes an array, whose entries are made only as they are wanted."""
    if isinstance(value, GeneratorType):
        yield b"["
        for number, entry in enumerate(value):
            yield b"," if number else b""
            yield from _json_parts(entry)
        yield b"]"
    elif _has_generator(value):
        for number, (name, entry) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if number else b"{", to_json(name))
            yield from _json_parts(entry)
        yield b"}"
    else:
        yield to_json(value)


def _has_generator(value: Any) -> bool:
    return isinstance(value, dict) and any(
        isinstance(entry, GeneratorType) or _has_generator(entry) for entry in value.values()
    )
