"""A logged conversation as tokens, and which of them the assistant wrote."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from trtkit.errors import TrtkitError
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

    A template may rewrite history, as by dropping old reasoning. So a turn holds only tokens that it also has as the
    last message, and an earlier one whose prompt was rewritten is left out.
    """
    turns: list[range] = []
    for index, message in enumerate(entry["messages"][: len(tokens)]):  # a message takes a token at least
        if not index or message.get("role") != "assistant":
            continue
        try:
            history, answered = (conversation_tokens(entry, tokenizer, count) for count in (index, index + 1))
            prompt = conversation_tokens(entry, tokenizer, index, opens_reply=True)
        except TrtkitError:  # the template refuses a conversation that ends here
            continue
        # Not the prompt's whole length: its last tokens may open the thinking, or merge with the reply's first.
        start, reply_start = _shared(prompt, tokens), _shared(prompt, answered)
        if start == len(tokens):
            break
        if min(start, reply_start) < max(_shared(prompt, history), turns[-1].stop if turns else 1):
            continue
        reply = list(takewhile(lambda token: token not in end_tokens, answered[min(start, reply_start) :]))
        stop = start + _kept(reply, tokens[start:])
        if stop < len(tokens) and tokens[stop] in end_tokens:
            stop += 1
        if stop > start:
            turns.append(range(start, stop))
    last = _last_text(entry, tokens, tokenizer, end_tokens)
    return [*turns, last] if last and not (turns and turns[-1].stop > last.start) else turns


def _last_text(
    entry: Mapping[str, Any], tokens: Sequence[int], tokenizer: Tokenizer, end_tokens: Collection[int]
) -> range | None:
    """The final answer, found without its prompt, which gpt-oss's and Mistral's templates rewrite behind it."""
    *before, last = entry["messages"]
    if not (before and last.get("role") == "assistant" and last.get("content")):
        return None
    others = ({**entry, "messages": [*before, {**last, "content": text}]} for text in ("a", "b"))
    first, second = (conversation_tokens(other, tokenizer) for other in others)
    start = _shared(first, second)
    ends = (at + 1 for at in range(start, len(tokens)) if tokens[at] in end_tokens)
    return range(max(start, 1), next(ends, len(tokens))) if first != second else None


def _kept(reply: Sequence[int], tokens: Sequence[int]) -> int:
    """How many of the first `tokens` are the reply, of which one stretch may have been dropped."""
    head = _shared(reply, tokens)
    for tail in range(head + 1, len(reply)):
        length = min(len(reply) - tail, len(tokens) - head)
        if all(reply[tail + offset] == tokens[head + offset] for offset in range(length)):
            return head + length
    return head


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
