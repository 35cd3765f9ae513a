"""Follows one request, and makes its text and its outputs."""

from __future__ import annotations

from collections.abc import Callable

from trtkit.runtime.detokenizer import Detokenizer
from trtkit.runtime.outputs import CompletionOutput
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import FinishReason, Request


class Reply:
    """Text is made token by token only for a stream (`on_piece`) or stop strings, and otherwise once, at the end."""

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        index: int,
        detokenizer: Detokenizer | None,
        on_piece: Callable[[CompletionOutput, int], None] | None = None,
    ) -> None:
        self.request = request
        self._params = params
        self._index = index
        self._detokenizer = detokenizer
        self._on_piece = on_piece
        self._texts: list[str] = []
        if on_piece or params.stop:
            request.listener = self._hear

    def finished(self) -> bool:
        return self.request.finish_reason is not None

    def output(self) -> CompletionOutput:
        request, tokens = self.request, self.request.reply
        if self._texts or not self._detokenizer:
            text = "".join(self._texts)
        else:
            text = self._detokenizer.whole(tokens[:-1] if request.finish_reason == "stop" else tokens)
        logprobs = None if self._params.logprobs is None else request.logprobs
        return CompletionOutput(self._index, text, tokens, request.finish_reason, logprobs)

    def _hear(self, token: int, reason: FinishReason | None) -> bool:
        text = ""
        if detokenizer := self._detokenizer:
            if reason != "stop":
                text = detokenizer.push(token)
            if reason:
                text += detokenizer.flush()
            if detokenizer.stopped:
                reason = "stop"
        if self._on_piece:
            logprobs = None if self._params.logprobs is None else self.request.logprobs[-1:]
            self._on_piece(CompletionOutput(self._index, text, [token], reason, logprobs), self.request.cached_tokens)
        else:
            self._texts.append(text)
        return reason == "stop"
