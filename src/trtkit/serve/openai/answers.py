"""The JSON of one call's answer, whole or as the chunks of a stream."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from trtkit.runtime.outputs import CompletionOutput
from trtkit.runtime.tokenizer import Tokenizer
from trtkit.serve.openai.bodies import StreamOptions
from trtkit.serve.service import Call

Json = dict[str, Any]


class Answer(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, model: str, tokenizer: Tokenizer, options: StreamOptions) -> None:
        self.call, self._tokenizer, self._options = call, tokenizer, options
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if call.streams else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tokens: Counter[int] = Counter()  # sent so far, by reply

    def whole(self) -> Json:
        return self._head | {"choices": list(map(self._choice, self.call.take())), "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        """For what the replies have gained."""
        for piece in self.call.take():
            chunk = self._head | {"choices": [self._choice(piece)]}
            if self._options.include_usage:
                chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
            yield chunk

    def last_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._options.include_usage else []

    @abstractmethod
    def _content(self, piece: CompletionOutput) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: CompletionOutput) -> Json: ...

    def _choice(self, piece: CompletionOutput) -> Json:
        logprobs = None if piece.logprobs is None else self._logprobs(piece)
        reason = None if piece.finish_reason == "error" else piece.finish_reason  # the error itself follows
        choice = {"index": piece.index, **self._content(piece), "logprobs": logprobs, "finish_reason": reason}
        self._tokens[piece.index] += len(piece.token_ids)
        return choice

    def _usage(self) -> Json:
        prompt, generated = self.call.prompt_tokens, self._tokens.total()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self.call.cached_tokens},
        }

    def _spelled(self, token: int) -> str:
        """Parts of a character are spelled as OpenAI spells them, so that no two of them look alike."""
        data = self._tokenizer.piece_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, piece: CompletionOutput) -> Json:
        role = {} if self._tokens[piece.index] else {"role": "assistant"}
        return {"delta" if self.call.streams else "message": {**role, "content": piece.text}}

    def _logprobs(self, piece: CompletionOutput) -> Json:
        return {
            "content": [
                self._entry(token, found.chosen) | {"top_logprobs": [self._entry(*top) for top in found.top.items()]}
                for token, found in zip(piece.token_ids, piece.logprobs or (), strict=True)
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._spelled(token), "logprob": logprob, "bytes": list(self._tokenizer.piece_bytes(token))}


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: Call, model: str, tokenizer: Tokenizer, options: StreamOptions) -> None:
        super().__init__(call, model, tokenizer, options)
        self._characters: Counter[int] = Counter()  # begun so far, by reply

    def _content(self, piece: CompletionOutput) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: CompletionOutput) -> Json:
        found, offsets = piece.logprobs or [], []
        for token in piece.token_ids:
            offsets.append(self._characters[piece.index])
            if token not in self._tokenizer.special_ids:
                self._characters[piece.index] += sum(byte >> 6 != 0b10 for byte in self._tokenizer.piece_bytes(token))
        return {
            "tokens": list(map(self._spelled, piece.token_ids)),
            "token_logprobs": [entry.chosen for entry in found],
            "top_logprobs": [{self._spelled(token): value for token, value in entry.top.items()} for entry in found],
            "text_offset": offsets,
        }
