"""The forms that a prompt may take, and the token ids of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.runtime.text.tokenizer import Tokenizer

# Raw text, token ids, or a mapping with one of PROMPT_KEYS and perhaps "add_special_tokens".
Prompt = str | Sequence[int] | Mapping[str, Any]
PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids")

# These may stand beside "messages" or among its "chat_template_kwargs".
_CHAT_FLAGS = ("add_generation_prompt", "continue_final_message")
_CHAT_KEYS = ("tools", *_CHAT_FLAGS)
_REPLY_KEYS = ("tool_choice", "parallel_tool_calls", "reasoning_effort")
CHAT_OPTIONS = frozenset((*_CHAT_KEYS, *_REPLY_KEYS, "chat_template_kwargs", "add_special_tokens", "cache_salt"))
# Arguments of transformers' `apply_chat_template` that would change the prompt, and that no template acts on.
_NOT_VARIABLES = {"messages", "conversation", "truncation", "padding", "sanitize_control_tokens", "tokenizer_kwargs"}


class ChatOptionError(TrtkitError):
    """One option of a conversation is at fault."""

    def __init__(self, message: str, option: str = "tools") -> None:
        super().__init__(message)
        self.option = option


def prompt_key(prompt: Mapping[str, Any]) -> str:
    keys = [key for key in PROMPT_KEYS if prompt.get(key) is not None]
    if len(keys) != 1:
        raise TrtkitError('Give exactly one of "prompt", "messages" and "prompt_token_ids".')
    if not isinstance(prompt[keys[0]], str if keys == ["prompt"] else list | tuple | np.ndarray):
        raise TrtkitError(f'"{keys[0]}" must be {"text" if keys == ["prompt"] else "a list"}.')
    return keys[0]


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, Mapping) and prompt.get("messages") is not None


def is_continued(prompt: Prompt) -> bool:
    """Whether the reply goes on from the prompt's own text, instead of beginning a turn."""
    if isinstance(prompt, Mapping) and is_chat(prompt):
        return bool(template_variables(prompt).get("continue_final_message"))
    return True


def token_ids(prompt: Prompt, tokenizer: Tokenizer | None, max_length: int) -> Sequence[int]:
    content: Any = prompt[prompt_key(prompt)] if isinstance(prompt, Mapping) else prompt
    if not (is_chat(prompt) or isinstance(content, str)):
        if not isinstance(content, list | tuple | range | np.ndarray):
            raise TrtkitError(f"A prompt is text or a list of token ids, not {content!r:.100}.")
        return content  # type: ignore[return-value]
    if tokenizer is None:
        raise TrtkitError("This model has no tokenizer, so it takes only token ids (prompt_token_ids).")
    options = prompt if isinstance(prompt, Mapping) else {}
    adds_special_tokens = flag(options, "add_special_tokens", default=not is_chat(prompt))
    if is_chat(prompt):
        variables = template_variables(options)
        if (effort := options.get("reasoning_effort")) is not None:
            variables = tokenizer.chat_template(variables).effort_variables(effort) | variables
        return tokenizer.encode_chat(content, variables, adds_special_tokens, max_length)
    if given := [key for key in (*_CHAT_KEYS, *_REPLY_KEYS) if options.get(key)]:
        raise TrtkitError(f'"{given[0]}" is for a conversation. Give "messages" instead of "prompt", or leave it out.')
    return tokenizer.encode(content, adds_special_tokens, max_length)


def template_variables(prompt: Mapping[str, Any]) -> dict[str, Any]:
    variables = prompt.get("chat_template_kwargs") or {}
    if not (isinstance(variables, Mapping) and all(isinstance(name, str) for name in variables)):
        raise TrtkitError('"chat_template_kwargs" must map names to values.')
    if refused := sorted(variables.keys() & _NOT_VARIABLES):
        raise TrtkitError(f'"{refused[0]}" is not supported in "chat_template_kwargs". Leave it out.')
    merged = {name: value for name, value in variables.items() if value is not None or name not in _CHAT_KEYS}
    for key in _CHAT_KEYS:
        if prompt.get(key) is not None and merged.setdefault(key, prompt[key]) != prompt[key]:
            raise TrtkitError(f'"{key}" has another value in "chat_template_kwargs". Give it once.')
    return merged | {key: flag(merged, key, False) for key in _CHAT_FLAGS if key in merged}


def flag(options: Mapping[str, Any], key: str, default: bool) -> bool:
    if (value := options.get(key)) not in (None, True, False):
        raise TrtkitError(f'"{key}" must be true or false, not {value!r:.100}.')
    return default if value is None else bool(value)
