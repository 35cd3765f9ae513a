"""What an engine is to its callers, whoever schedules its requests: trtkit or TensorRT-LLM."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.model.limits import Limits
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import FinishReason, Request


class BaseEngine(ABC):
    """For one thread at a time, but for `prepare`. `SharedEngine` lends it to several."""

    preempts = False  # whether a running request gives way to those of other callers

    def __init__(self, limits: Limits, max_length: int, vocab_size: int, end_tokens: Iterable[int]) -> None:
        self.limits = limits
        self.max_length = max_length  # below the limit where the KV cache holds less
        self.lora_ids: Mapping[str, int] = {}  # of the adapters that it was opened with, from 1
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

    def lora_id(self, name: object) -> int:
        """0, the base model, for None."""
        if name is None:
            return 0
        if isinstance(name, str) and name in self.lora_ids:
            return self.lora_ids[name]
        remedy = f"Choose from {', '.join(self.lora_ids)}" if self.lora_ids else "Load it with --lora NAME=ADAPTER"
        raise TrtkitError(f"There is no LoRA adapter named {name!r:.100}. {remedy}.")

    def kv_cache_usage(self) -> tuple[int, int] | None:
        """The blocks in use and all the blocks, of the pool that keeps most. None where TensorRT-LLM has the cache."""
        return None

    def prepare(self, prompt: Sequence[int], params: SamplingParams | None) -> Request:
        """Checks a prompt and makes its request, which without `params` asks for the logits of every position."""
        self._check_length(len(prompt), reply_room=1 if params and params.max_tokens != 0 else 0)
        tokens = self._checked_tokens(prompt)
        request = self._sampling_request(tokens, params) if params else Request(tokens, None, len(tokens), frozenset())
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

    def check_follows_grammars(self) -> None:  # noqa: B027 (trtkit's own scheduler does)
        """Refuses to hold a reply to a schema, a regex, choices or tools, where this engine cannot."""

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

    def _sampling_request(self, tokens: list[int], params: SamplingParams) -> Request:
        if params.logit_bias and (token := max(params.logit_bias)) >= self._vocab_size:
            raise TrtkitError(f"logit_bias names token {token}, outside the vocabulary, 0 to {self._vocab_size - 1}.")
        end_tokens = (frozenset() if params.ignore_eos else self._end_tokens).union(params.stop_token_ids)
        if params.min_tokens:
            self._check_length(len(tokens), reply_room=params.min_tokens)
            params = params.ending_at([token for token in end_tokens if 0 <= token < self._vocab_size])
            if len(params.stop_token_ids) == self._vocab_size:
                raise TrtkitError("Every token is a stop token, so no reply can reach min_tokens.")
        room = self.max_length if params.max_tokens is None else params.max_tokens
        return Request(tokens, params, min(self.max_length, len(tokens) + room), end_tokens)

    def _extend(self, request: Request, token: int) -> None:
        request.tokens.append(token)
        reason: FinishReason | None = (
            "stop" if token in request.end_tokens else "length" if len(request.tokens) >= request.max_length else None
        )
        if reason and request.max_length == request.prompt_length:
            self._end_without_reply(request)
            return
        if request.listener and request.listener(token, reason):
            reason = "stop"
        if reason:
            self._finish(request, reason)

    def _end_without_reply(self, request: Request) -> None:
        """For `max_tokens=0`. A prompt's last step always samples, so that token is dropped."""
        request.tokens.pop()
        request.logprobs.clear()
        if request.listener:
            request.listener(None, "length")
        self._finish(request, "length")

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
        least = f" and min_tokens is {reply_room}" if reply_room > 1 else ""
        raise ContextLengthError(
            f"The prompt has {length} tokens{least}, and {holder} {self.max_length} for prompt and reply together. "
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
