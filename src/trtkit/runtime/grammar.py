"""Keeps a reply to a JSON schema, by saying which tokens may come next."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from trtkit.errors import TrtkitError
from trtkit.runtime.step import TokenMask
from trtkit.runtime.tokenizer import Tokenizer

# Given free whitespace, a model that is unsure what to write next can write spaces until its length limit.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class JsonConstraint:
    """Follows one reply. Once the value is whole, only end tokens are allowed."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, ends: list[int]) -> None:
        self._matcher, self._vocab_size, self._ends = matcher, vocab_size, ends

    @classmethod
    def of(
        cls, schema: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]
    ) -> JsonConstraint:
        ends = sorted(token for token in end_tokens if 0 <= token < vocab_size)
        if not ends:
            raise TrtkitError("This model has no end token, which JSON output needs to end its reply.")
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(dict(schema)), defaults=_LAYOUT)
        except (TypeError, ValueError, RecursionError) as error:
            raise _unfit(str(error)) from None
        return cls(LLMatcher(_vocabulary(tokenizer, vocab_size, ends[0]), grammar, log_level=0), vocab_size, ends)

    def copy(self) -> JsonConstraint:
        return JsonConstraint(self._matcher.deep_copy(), self._vocab_size, self._ends)

    def allowed(self) -> TokenMask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _unfit(self._matcher.get_error())
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._ends] = self._matcher.is_accepting()  # the matcher knows only the first of them
        if not mask.any():
            raise _unfit("no token of this model can go on from here")
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def _unfit(reason: str) -> TrtkitError:
    cause = reason.strip().partition("\n")[0]
    return TrtkitError(f"The JSON schema cannot be enforced: {cause:.300}")


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int, end_token: int) -> LLTokenizer:
    try:
        return LLTokenizer(tokenizer.as_json(), max(vocab_size, tokenizer.size), end_token, LLTokenizer.json_slices())
    except ValueError as error:
        raise TrtkitError(f"JSON output does not work with this model's tokenizer: {error}") from None
