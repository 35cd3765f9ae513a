"""Follows requests that TensorRT-LLM schedules itself, through its Python API or through Triton Inference Server."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.limits import Limits
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.request import Request
from trtkit.runtime.step import Logprobs
from trtkit.runtime.trtllm.abilities import Abilities
from trtkit.runtime.trtllm.options import check_prompt_length

_STEP_SECONDS = 0.005  # the longest that another thread's new request waits to be handed over


@dataclass(slots=True)
class RemoteResponse:
    """What one response added to a request."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # with the first token
    logits: NDArray[np.float32] | None = None
    cached_tokens: int = 0
    finish_reason: str | None = None  # TensorRT-LLM's, on the last response
    error: Exception | None = None
    is_fatal: bool = False  # the error ended TensorRT-LLM's executor, and not only this request


class RemoteEngine(BaseEngine):
    """Other threads put responses in `_responses`. Requests change, and listeners are called, only in `step`."""

    _abilities: Abilities

    def __init__(
        self, limits: Limits, max_length: int, vocab_size: int, end_tokens: Iterable[int], longest_prompt: int
    ) -> None:
        super().__init__(limits, max_length, vocab_size, end_tokens)
        self._longest_prompt = longest_prompt
        self._responses: SimpleQueue[RemoteResponse] = SimpleQueue()
        self._failure: Exception | None = None

    def check_follows_grammars(self) -> None:
        if self._abilities.follows_schemas:
            return
        what = "hold a reply to a JSON schema, a regex, choices or tools"
        if self._abilities.is_pytorch:
            raise TrtkitError(f"TensorRT-LLM cannot {what} with this model's tokenizer. Use another --backend.")
        raise TrtkitError(
            f"A TensorRT-LLM engine cannot {what}. Use --backend native, or TensorRT-LLM's PyTorch backend: "
            "run the output of `trtkit export hf`."
        )

    def add(self, request: Request) -> None:
        self._unfinished[request] = None
        self._send(request)

    def step(self) -> None:
        """Takes in what has arrived. Once the executor has failed, every step says so, to each thread that waits."""
        with suppress(Empty):
            if self._failure is None:
                self._take(self._responses.get(timeout=_STEP_SECONDS))
                for _ in range(self._responses.qsize()):
                    self._take(self._responses.get())
        if self._failure:
            raise TrtkitError(f"TensorRT-LLM failed: {self._failure}") from self._failure

    @abstractmethod
    def _send(self, request: Request) -> None:
        """Starts the request, without waiting for it."""

    def _check_supported(self, request: Request) -> None:
        if request.max_length == request.prompt_length:
            self._check_length(request.prompt_length, reply_room=1)  # it always generates a token
        check_prompt_length(request.prompt_length, self._longest_prompt)

    def _take(self, response: RemoteResponse) -> None:
        request = response.request
        if response.is_fatal:
            self._failure = response.error
        elif request.finish_reason:
            return
        elif response.error:
            self._fail(request, str(response.error))
        elif request.params is None:
            request.logits = response.logits
            self._finish(request, "length")
        elif request.params.logprobs is not None and len(response.logprobs) < len(response.tokens):
            self._fail(request, "it gave no log-probability for the token that it chose")
        elif response.tokens and _lacks_prompt_logprobs(response):
            self._fail(request, "it gave no logits for the prompt")
        else:
            self._extend_by(response)

    def _extend_by(self, response: RemoteResponse) -> None:
        request, reason = response.request, response.finish_reason
        request.cached_tokens = response.cached_tokens
        request.prompt_logprobs += response.prompt_logprobs
        if reason == "length":  # short of KV memory, the PyTorch backend lowers its own limit
            request.max_length = min(request.max_length, len(request.tokens) + len(response.tokens))
        for index, token in enumerate(response.tokens):
            request.logprobs += response.logprobs[index : index + 1]
            self._extend(request, token)
            if request.finish_reason:
                return
        if reason:
            self._fail(request, f"it ended the reply after {len(request.reply)} tokens (reason: {reason})")

    def _fail(self, request: Request, cause: str) -> None:
        request.error = f"TensorRT-LLM failed this request: {cause}"
        self._finish(request, "error")


def _lacks_prompt_logprobs(response: RemoteResponse) -> bool:
    request = response.request
    count = len(request.prompt_logprobs) + len(response.prompt_logprobs)
    return request.prompt_top_k is not None and count != request.prompt_length - 1
