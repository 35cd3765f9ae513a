"""What generation returns, in the shape that TensorRT-LLM and vLLM use."""

from __future__ import annotations

from dataclasses import dataclass

from trtkit.runtime.request import FinishReason
from trtkit.runtime.step import Logprobs


@dataclass(slots=True)
class CompletionOutput:
    """One reply or, in a stream, what it gained since the last piece."""

    index: int  # among the `n` replies to its prompt
    text: str  # without the end token or stop string
    token_ids: list[int]
    finish_reason: FinishReason | None  # None while a stream goes on
    logprobs: list[Logprobs] | None = None  # one for each token, where asked for


@dataclass(slots=True)
class RequestOutput:
    index: int  # of the prompt in the call
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cached_tokens: int = 0  # of the prompt, reused from the KV cache
    error: str | None = None  # why the prompt was refused, or a reply could not go on
