"""Prompt lookup: proposes the tokens that followed an earlier occurrence of the request's last n tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trtkit.runtime.speculative.estimates import AcceptanceRates

# The acceptance rate after an n-gram match of up to so many tokens, before a request shows otherwise.
_PRIORS = {1: 0.15, 2: 0.3, 3: 0.45, 5: 0.6, 8: 0.75, 16: 0.87, 32: 0.95}
_LONGEST = max(_PRIORS)
_KIND_OF_LENGTH = [sum(length > most for most in _PRIORS) for length in range(_LONGEST + 1)]
_CHARACTERS = 0x110000


class NgramProposer:
    """Follows one request. Each new token shows whether the proposal was right, even if no step verified it."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens  # the request's own, which grow
        # With a character for each token, `str` searches faster than an index could be kept.
        self._text = "".join([chr(token % _CHARACTERS) for token in tokens])
        self._acceptance = AcceptanceRates(list(_PRIORS.values()))
        self._source = 0  # where the draft tokens are copied from
        self._length = 0  # of the match that ends there
        self._last_long_match = 0  # where it ended
        self._search()

    def propose(self) -> Iterator[tuple[int, float]]:
        """Tokens, each with the chance that it and all before it are accepted."""
        self._catch_up()
        tokens, length, chance = self._tokens, self._length, 1.0
        period, ahead = len(tokens) - self._source, 0
        while length:
            chance *= self._acceptance.rate(_KIND_OF_LENGTH[min(length + ahead, _LONGEST)])
            yield tokens[self._source + ahead % period], chance
            ahead += 1

    def _catch_up(self) -> None:
        for token in self._tokens[len(self._text) :]:
            self._text += chr(token % _CHARACTERS)
            accepted = bool(self._length) and self._tokens[self._source] == token
            if self._length:
                self._acceptance.note(_KIND_OF_LENGTH[self._length], accepted)
            if accepted:
                self._source, self._length = self._source + 1, min(self._length + 1, _LONGEST)
                if self._length > 3:
                    self._last_long_match = self._source
            else:
                self._search()

    def _search(self) -> None:
        """Finds the longest match. Of equal ones, the next after the last long match, as when text is edited."""
        text, resume, self._length = self._text, self._last_long_match, 0
        for length in range(1, min(_LONGEST + 1, len(text))):
            found = text.find(text[-length:], max(0, resume - length), -1) if resume else -1
            if found < 0 and (found := text.rfind(text[-length:], 0, -1)) < 0:
                break
            self._source, self._length = found + length, length
