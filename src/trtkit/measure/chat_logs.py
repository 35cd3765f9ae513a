"""A logged conversation as tokens, and which of them the assistant wrote."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from trtkit.runtime.text.prompts import prompt_key, token_ids
from trtkit.runtime.text.tokenizer import Tokenizer

MAX_CONVERSATION_TOKENS = 2**22
_RENDERED_KEYS = ("tools", "chat_template_kwargs")  # a log's other keys are its ids, settings and the like


def conversation_tokens(
    entry: Mapping[str, Any], tokenizer: Tokenizer, count: int | None = None, *, opens_reply: bool = False
) -> list[int]:
    """Of the first `count` messages, or of all."""
    prompt_key(entry)
    prompt = {key: entry.get(key) for key in _RENDERED_KEYS}
    prompt |= {"messages": entry["messages"][:count], "add_generation_prompt": opens_reply}
    return list(token_ids(prompt, tokenizer, MAX_CONVERSATION_TOKENS))


def assistant_turns(
    entry: Mapping[str, Any], tokens: Sequence[int], tokenizer: Tokenizer, end_tokens: Collection[int]
) -> list[range]:
    """Where they lie in `tokens`, the start of the whole conversation. Each runs from its prompt to its end token.

    A template may rewrite history, as by dropping old reasoning. A turn whose prompt is gone with it is left out.
    """
    turns: list[range] = []
    for index, message in enumerate(entry["messages"]):
        if not index or message.get("role") != "assistant":
            continue
        prompt = conversation_tokens(entry, tokenizer, index, opens_reply=True)
        history = _shared(prompt, conversation_tokens(entry, tokenizer, index))
        if history >= len(tokens):
            break
        # Not the prompt's whole length: its last tokens may open the thinking, or merge with the reply's first.
        if (start := _shared(prompt, tokens)) < history:
            continue
        if turns and turns[-1].stop > history:  # the turn before has no end token
            turns[-1] = range(turns[-1].start, history)
        ends = (at + 1 for at in range(start, len(tokens)) if tokens[at] in end_tokens)
        turns.append(range(max(start, 1), next(ends, len(tokens))))
    return [turn for turn in turns if turn]


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
