"""The forms that a prompt may take, and the token ids of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.runtime.tokenizer import Tokenizer

# Raw text, token ids, or a mapping with one of PROMPT_KEYS.
Prompt = str | Sequence[int] | Mapping[str, Any]
PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids")

_QUICK_CHARACTERS = 2**20  # tokenized within a second


def prompt_key(prompt: Mapping[str, Any]) -> str:
    keys = [key for key in PROMPT_KEYS if prompt.get(key) is not None]
    if len(keys) != 1:
        raise TrtkitError('Give exactly one of "prompt", "messages" and "prompt_token_ids".')
    if not isinstance(prompt[keys[0]], str if keys == ["prompt"] else list | tuple | np.ndarray):
        raise TrtkitError(f'"{keys[0]}" must be {"text" if keys == ["prompt"] else "a list"}.')
    return keys[0]


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, Mapping) and prompt.get("messages") is not None


def token_ids(prompt: Prompt, tokenizer: Tokenizer | None, max_length: int) -> Sequence[int]:
    content: Any = prompt[prompt_key(prompt)] if isinstance(prompt, Mapping) else prompt
    if not (is_chat(prompt) or isinstance(content, str)):
        if not isinstance(content, list | tuple | range | np.ndarray):
            raise TrtkitError(f"A prompt is text or a list of token ids, not {content!r:.100}.")
        return content  # type: ignore[return-value]
    if tokenizer is None:
        raise TrtkitError("This model has no tokenizer, so it takes only token ids (prompt_token_ids).")
    if isinstance(prompt, Mapping) and is_chat(prompt):
        variables = prompt.get("chat_template_kwargs") or {}
        if not isinstance(variables, Mapping):
            raise TrtkitError('"chat_template_kwargs" must map names to values.')
        content = tokenizer.render_chat(content, {"tools": prompt.get("tools"), **variables})
    _refuse_endless(content, tokenizer, max_length)
    return tokenizer.encode(content, add_special_tokens=not is_chat(prompt))


def _refuse_endless(text: str, tokenizer: Tokenizer, max_length: int) -> None:
    """Counting every token of a huge text would take minutes and gigabytes."""
    head = max(_QUICK_CHARACTERS, 16 * max_length)
    if len(text) > head and (count := len(tokenizer.encode(text[:head]))) > 2 * max_length:
        raise TrtkitError(
            f"The prompt has over {count} tokens, and this engine's limit is {max_length} for prompt and reply "
            "together. Shorten the prompt."
        )
