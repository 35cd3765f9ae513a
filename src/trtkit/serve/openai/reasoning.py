"""OpenAI's `reasoning_effort`, as the variables of a model's chat template."""

from __future__ import annotations

from typing import Any

from trtkit.runtime.text.prompts import token_ids
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.openai.errors import ApiError

_SWITCHES = ("enable_thinking", "thinking")  # Qwen's name, and DeepSeek's and Granite's
_SAMPLE_TOKENS = 2**16


def reasoning_variables(effort: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """Refuses an effort that the template gives no sign of heeding."""
    variables = dict.fromkeys(_SWITCHES, effort != "none") | {"reasoning_effort": effort}
    prompt = _sample(variables, tokenizer)
    if effort == "none":
        if prompt.rstrip().endswith("<think>"):
            raise _refusal("This model's chat template always makes it reason, so reasoning_effort cannot be none.")
    elif prompt == _sample(variables | {"reasoning_effort": "high" if effort == "low" else "low"}, tokenizer):
        raise _refusal('This model\'s chat template has no levels of reasoning_effort. Leave it out, or give "none".')
    return variables


def _sample(variables: dict[str, Any], tokenizer: Tokenizer) -> str:
    prompt = {"messages": [{"role": "user", "content": "Hello"}], "chat_template_kwargs": variables}
    return tokenizer.decode(token_ids(prompt, tokenizer, _SAMPLE_TOKENS))


def _refusal(message: str) -> ApiError:
    return ApiError(400, message, param="reasoning_effort", code="unsupported_value")
