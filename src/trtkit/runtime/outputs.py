"""What generation returns, in the shape that TensorRT-LLM and vLLM use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from trtkit.runtime.request import FinishReason
from trtkit.runtime.step import Logprobs

ReplyFinishReason = FinishReason | Literal["tool_calls"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call or, in a stream, what it gained since the last piece. Every piece has its id and name."""

    index: int  # among the calls of its reply
    id: str
    name: str
    arguments: str  # a JSON object, as text
    finished: bool  # its arguments are whole. One that a limit cuts short never is


def joined_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    """One entry for each call that the pieces belong to."""
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [replace(own[-1], arguments="".join(piece.arguments for piece in own)) for own in by_index.values()]


@dataclass(slots=True)
class CompletionOutput:
    """One reply or, in a stream, what it gained since the last piece."""

    index: int  # among the `n` replies to its prompt
    text: str  # all that the model wrote, without the end token or stop string
    token_ids: list[int]
    finish_reason: ReplyFinishReason | None  # None while a stream goes on
    logprobs: list[Logprobs] | None = None  # one for each token, where asked for
    content: str = ""  # the text without reasoning and tool calls
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()  # outside a stream, only finished ones

    @property
    def message(self) -> dict[str, Any]:
        """A whole reply as the assistant's turn, to append to its conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(slots=True)
class RequestOutput:
    index: int  # of the prompt in the call
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cached_tokens: int = 0  # of the prompt, reused from the KV cache
    error: str | None = None  # why the prompt was refused, or a reply could not go on
    prompt_logprobs: list[Logprobs | None] | None = None  # one for each token, but None for the first
