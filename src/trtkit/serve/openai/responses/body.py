"""The body of a request."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.call import ClientCall
from trtkit.serve.openai.answers import Answer
from trtkit.serve.openai.bodies import Body
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.guides import Guide, JsonSchema, schema_guide
from trtkit.serve.openai.json_text import Json
from trtkit.serve.openai.responses.answer import ResponseAnswer
from trtkit.serve.openai.responses.items import STATELESS, chat_messages, chat_tool, chat_tool_choice
from trtkit.serve.openai.strict import Strict

_NO_LOGPROBS = "Log-probabilities come from /v1/chat/completions."


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class Text(Strict):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Strict):
    effort: str | None = None
    # The reasoning itself is sent, so there is never a summary of it.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponseBody(Body):
    prompt_field: ClassVar[str] = "input"
    remedies: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "context_management"), STATELESS),
        "background": "This server keeps no state: wait for the answer, or stream it.",
        "truncation": "Nothing is cut here: a prompt that is too long gets an error.",
        "top_logprobs": _NO_LOGPROBS,
        "max_tokens": "Use max_output_tokens.",
        "messages": "Use input.",
        "response_format": "Use text.format.",
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Any] = []  # noqa: RUF012 (pydantic copies it)
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[str] | None = None  # but for log-probabilities, all that it can name is absent or always there
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self) -> list[Json]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            raise ApiError(400, "input must be text, or a list of items.", param="input")
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        prompt = {
            "messages": opening + chat_messages(items),
            "tools": [chat_tool(tool, f"tools.{index}") for index, tool in enumerate(self.tools)] or None,
            "tool_choice": chat_tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "add_special_tokens": self.add_special_tokens,
        }
        return [prompt]

    def answer(self, call: ClientCall, model: str, tokenizer: Tokenizer, params: SamplingParams) -> Answer:
        text_format = self.text.format or TextFormat(type="text")
        settings = {
            "model": model,
            "instructions": self.instructions,
            "tools": self.tools,
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": text_format.model_dump(by_alias=True, exclude_unset=True)},
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "metadata": self.metadata or {},
            "previous_response_id": None,
            "background": False,
            "store": False,
            "truncation": "disabled",
        }
        return ResponseAnswer(call, settings, bool(self.stream_options.include_obfuscation))

    def _guides(self) -> list[Guide]:
        wanted = self.text.format
        if wanted and wanted.definition is not None and wanted.type != "json_schema":
            raise ApiError(400, 'A schema needs the type "json_schema".', param="text.format")
        return ([schema_guide(wanted.definition)] if wanted and wanted.type != "text" else []) + super()._guides()

    def _renamed(self) -> Json:
        if "message.output_text.logprobs" in (self.include or ()):
            raise ApiError(400, _NO_LOGPROBS, param="include", code="unsupported_value")
        return {} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens}
