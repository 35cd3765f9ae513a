"""What an engine is to its callers, whoever schedules its requests: trtkit or TensorRT-LLM."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.model.limits import Limits
from trtkit.runtime.params import MAX_LOGPROBS, SamplingParams
from trtkit.runtime.request import FinishReason, Request


class BaseEngine(ABC):
    """For one thread at a time, but for `prepare`. `SharedEngine` lends it to several."""

    preempts = False  # whether a running request gives way to those of other callers

    def __init__(self, limits: Limits, max_length: int, vocab_size: int, end_tokens: Iterable[int]) -> None:
        self.limits = limits
        self.max_length = max_length  # below the limit where the KV cache holds less
        self._vocab_size = vocab_size
        self._end_tokens = frozenset(end_tokens)
        self._unfinished: dict[Request, None] = {}

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._end_tokens

    def kv_cache_usage(self) -> tuple[int, int] | None:
        """The blocks in use and all the blocks, of the pool that keeps most. None where TensorRT-LLM has the cache."""
        return None

    def prepare(
        self, prompt: Sequence[int], params: SamplingParams | None, prompt_logprobs: int | None = None
    ) -> Request:
        """Checks a prompt and makes its request, which without `params` asks for the logits of every position.

        With `prompt_logprobs`, it scores the prompt's tokens before it samples, each beside so many of the likeliest.
        """
        self._check_length(len(prompt), reply_room=1 if params else 0)
        tokens = self._checked_tokens(prompt)
        if params is None:
            request = Request(tokens, None, len(tokens), frozenset())
        else:
            max_length = min(self.max_length, len(tokens) + (params.max_tokens or self.max_length))
            end_tokens = frozenset() if params.ignore_eos else self._end_tokens
            request = Request(tokens, params, max_length, end_tokens.union(params.stop_token_ids))
        if prompt_logprobs is not None:
            if params is None:
                raise TrtkitError("A request for logits cannot have prompt_logprobs too.")
            if prompt_logprobs not in range(MAX_LOGPROBS + 1):
                raise TrtkitError(
                    f"prompt_logprobs must be a whole number from 0 to {MAX_LOGPROBS}, not {prompt_logprobs!r:.30}."
                )
            request.prompt_top_k = int(prompt_logprobs)
        self._check_supported(request)
        return request

    @abstractmethod
    def add(self, request: Request) -> None: ...

    @abstractmethod
    def step(self) -> None:
        """Moves the unfinished requests on, and calls their listeners."""

    @abstractmethod
    def release(self) -> None:
        """Frees the device, and leaves the requests as they are."""

    @abstractmethod
    def _remove(self, request: Request) -> None:
        """Stops the work on a request that is about to finish."""

    def abandon(self, request: Request) -> None:  # noqa: B027 (only an engine that works between steps has to act)
        """Says that `cancel` will follow before the next step. Any thread may call it, at any moment."""

    def cancel(self, request: Request) -> None:
        if request.finish_reason is None:
            self._finish(request, "cancelled")

    def generate(self, prompts: Iterable[Sequence[int]], params: SamplingParams | None) -> list[Request]:
        """Runs the prompts to their ends."""
        requests = [self.prepare(prompt, params) for prompt in prompts]
        for request in requests:
            self.add(request)
        while self.busy:
            self.step()
        return requests

    def close(self) -> None:
        for request in list(self._unfinished):
            self.cancel(request)
        self.release()

    def _check_supported(self, request: Request) -> None:  # noqa: B027 (trtkit's own scheduler supports all)
        """Refuses a request that this engine would get wrong."""

    def _extend(self, request: Request, token: int) -> None:
        request.tokens.append(token)
        reason: FinishReason | None = (
            "stop" if token in request.end_tokens else "length" if len(request.tokens) >= request.max_length else None
        )
        if request.listener and request.listener(token, reason):
            reason = "stop"
        if reason:
            self._finish(request, reason)

    def _finish(self, request: Request, reason: FinishReason) -> None:
        self._remove(request)
        if reason == "error" and request.listener:
            request.listener(None, reason)
        request.finish_reason = reason
        request.listener = None
        self._unfinished.pop(request, None)

    def _check_length(self, length: int, reply_room: int) -> None:
        if not length:
            raise TrtkitError("The prompt is empty.")
        if length + reply_room <= self.max_length:
            return
        if self.max_length < self.limits.max_seq_len:
            holder, remedy = "the KV cache holds", "give the KV cache more room (--kv-cache-tokens)"
        else:
            holder, remedy = "this engine's limit is", "raise --max-seq-len if the model allows it"
        raise ContextLengthError(
            f"The prompt has {length} tokens, and {holder} {self.max_length} for prompt and reply together. "
            f"Shorten the prompt, or {remedy}."
        )

    def _checked_tokens(self, prompt: Sequence[int]) -> list[int]:
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError as error:
            raise TrtkitError(f"Token ids must be integers: {error}.") from None
        for extreme in (min(tokens), max(tokens)):
            if not 0 <= extreme < self._vocab_size:
                raise TrtkitError(f"Token id {extreme} is outside the vocabulary, 0 to {self._vocab_size - 1}.")
        return tokens
