"""/v1/chat/completions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from trtkit.runtime.outputs import ToolCall
from trtkit.runtime.params import MAX_LOGPROBS, SamplingParams
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.call import ClientCall, ReplyDelta
from trtkit.serve.openai.answers import Answer, ChoicesAnswer, Columns, Part
from trtkit.serve.openai.bodies import ChoicesBody
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.json_text import Json, finite, spelled
from trtkit.serve.openai.strict import Strict


class ChatOptions(Strict):
    """All that makes a conversation's prompt. The runtime checks the values."""

    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None

    def chat_options(self) -> Json:
        return {name: getattr(self, name) for name in self.model_fields_set & ChatOptions.model_fields.keys()}


class ChatBody(ChoicesBody, ChatOptions):
    prompt_field: ClassVar[str] = "messages"
    remedies: ClassVar[dict[str, str]] = {
        "functions": "Use tools.",
        "function_call": "Use tool_choice.",
        "chat_template": "Start the server with --chat-template.",
    }

    messages: list[Any]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def prompts(self) -> list[Json]:
        return [{"messages": self.messages, **self.chat_options()}]

    def answer(self, call: ClientCall, model: str, tokenizer: Tokenizer, params: SamplingParams) -> Answer:
        return ChatAnswer(call, model, tokenizer, self.stream_options, self.prompt_logprobs)

    def _renamed(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return {"logprobs": self.top_logprobs if self.logprobs else None, **limit}


class ChatAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_choice(self, piece: ReplyDelta) -> tuple[Json, Columns]:
        message: Json = {"role": "assistant", "content": piece.text, **_reasoning(piece)}
        if calls := [_call(call) for call in piece.tool_calls() if call.finished]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}, self._columns(piece)

    def _more_fields(self) -> Json:
        if self._prompt_top_k is None:
            return {}
        return {"prompt_logprobs": self._prompt_logprobs(self.call.scored_prompts[0])}

    def _parts(self, piece: ReplyDelta) -> Iterator[Part]:
        """Each call has a chunk of its own, since some clients read only the first of a chunk's."""
        opening = ({} if piece.index in self._begun else {"role": "assistant"}) | _reasoning(piece)
        calls = piece.tool_calls()
        for text, logprobs, tokens, is_last in self._runs(piece, self._columns(piece)):
            # Some clients take any content, even empty, for the end of the reasoning or of a call.
            content = {"content": text} if text or not (calls or piece.reasoning) else {}
            yield Part({"delta": opening | content}, logprobs, tokens, is_last and not calls)
            opening = {}
        for call in calls:
            entry = _call(call) if call.index in piece.new_calls else {"function": {"arguments": call.arguments}}
            yield Part({"delta": {"tool_calls": [{"index": call.index, **entry}]}}, is_last=call is calls[-1])

    def _columns(self, piece: ReplyDelta) -> Columns:
        if piece.chosen is None:
            return {}
        return {
            "content": (
                self._entry(token, found.chosen) | {"top_logprobs": [self._entry(*top) for top in found.top.items()]}
                for token, found in piece.logprobs()
            )
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.piece_bytes(token)
        return {"token": spelled(data), "logprob": finite(logprob), "bytes": list(data)}


def _reasoning(piece: ReplyDelta) -> Json:
    """Under vLLM's name and DeepSeek's, as each has its clients."""
    return dict.fromkeys(("reasoning", "reasoning_content"), "".join(piece.reasoning)) if piece.reasoning else {}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
