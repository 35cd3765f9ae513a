"""Keeps the worker out of a reply's free text, where a mask would cost a round trip and rule out next to nothing.

The worker hears only the tokens at and after a marker. Its grammar takes any text between those, so it misses nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from trtkit.runtime.guided.grammar import Grammar, Matchers
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import ANY_TOKEN
from trtkit.runtime.step import TokenMask
from trtkit.runtime.text.detokenizer import Detokenizer
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.runtime.tools.markers import split_trigger
from trtkit.runtime.tools.parser import ReplyParser
from trtkit.runtime.tools.plan import ReplyPlan

_PLAIN = SamplingParams()


class GatedConstraint:
    def __init__(
        self, matchers: Matchers, grammar: Grammar, tokens: list[int], plan: ReplyPlan, tokenizer: Tokenizer
    ) -> None:
        """`tokens` are a request's own, which hold its prompt and will grow by its reply."""
        self._matchers, self._tokens, self._start = matchers, tokens, len(tokens)
        self._plan, self._tokenizer, found = plan, tokenizer, plan.format
        self._heard: list[int] = []
        self._held = matchers.follow(grammar, self._heard)
        openings = [syntax.opening for syntax in found.unanchored_calls]
        triggers = [split_trigger(opening)[1] for opening in ([] if plan.tools else openings)]
        trigger_ids = (found.markers.token_ids.get(text) or _token_id(text, tokenizer) for text in triggers)
        self._banned = {
            "reasoning": tuple(matchers.ends) if plan.must_call or plan.is_guided else (),
            "content": tuple(token for token in trigger_ids if token is not None),
        }
        closes = [span.close for span in (found.reasoning, found.content) if span and span.close]
        self._marker_starts = {part[0] for literal in openings + closes for part in split_trigger(literal)[:2] if part}
        self._ahead: Sequence[TokenMask | None] | None = None
        self._parser: ReplyParser | None = None  # made when the reply begins, since thousands may wait
        self._free_mask: TokenMask | None = None

    def first_mask(self) -> TokenMask:
        return self._held.first_mask()

    def ask(self) -> None:
        if self._parser is None:
            self._parser, self._read = ReplyParser(self._plan), self._start
            self._detokenizer = Detokenizer(self._tokenizer, _PLAIN, True, self._plan.format.markers)
            self._heard.clear()
            self._free_part = self._parser.free_part
        for token in self._tokens[self._read :]:
            self._follow(self._parser, token)
        self._read = len(self._tokens)
        if self._free_part:
            self._free_mask = _all_but(self._banned[self._free_part], self._matchers.vocab_size)
        else:
            self._free_mask = None
            self._held.ask()

    def mask(self, deadline: float) -> TokenMask | None:
        return self._held.mask(deadline) if self._free_mask is None else self._free_mask

    def ask_ahead(self, draft_tokens: Sequence[int]) -> None:
        if self._free_mask is None:
            self._ahead = None
            self._held.ask_ahead(draft_tokens)
            return
        count = next((index for index, token in enumerate(draft_tokens) if self._may_wake(token)), len(draft_tokens))
        self._ahead = [None if self._free_mask is ANY_TOKEN else self._free_mask] * count

    def masks_ahead(self, deadline: float) -> Sequence[TokenMask | None]:
        return self._held.masks_ahead(deadline) if self._ahead is None else self._ahead

    def restart(self) -> None:
        self._parser = None
        self._held.restart()

    def close(self) -> None:
        self._held.close()

    def _follow(self, parser: ReplyParser, token: int) -> None:
        detokenizer, before = self._detokenizer, self._free_part
        text = detokenizer.push(token)
        parser.push(text)
        # The worker must hear the whole of a character, or none of it.
        self._free_part = parser.free_part if before or not detokenizer.is_mid_character else None
        if before is None:
            self._heard.append(token)
        elif self._free_part != before:
            is_whole = token in self._plan.format.markers.marks or text == self._tokenizer.piece(token)
            self._heard += [token] if is_whole else self._tokenizer.encode(text, add_special_tokens=False)

    def _may_wake(self, token: int) -> bool:
        text = self._plan.format.markers.marks.get(token) or self._tokenizer.piece(token)
        return not self._marker_starts.isdisjoint(text)


def _token_id(text: str, tokenizer: Tokenizer) -> int | None:
    return tokenizer.token_id(text) if text.isprintable() else None


@lru_cache(maxsize=16)
def _all_but(banned: tuple[int, ...], vocab_size: int) -> TokenMask:
    return np.isin(np.arange(vocab_size), banned, invert=True) if banned else ANY_TOKEN
