"""Turns a reply into text as it grows, holding back what a later token could still change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from trtkit.runtime.tools.markers import Markers

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4  # at most, since that is the most bytes in a character
_MAX_HELD_TOKENS = 64
_FIRST_SURROGATE = 0xD800


class Detokenizer:
    """With `continues`, the reply goes on from the prompt's text, so a space at its start is kept.

    With `markers`, `push` and `flush` give marked text, and `visible` turns that into what the caller is to see.
    """

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, continues: bool, markers: Markers | None = None
    ) -> None:
        self.stopped = False  # by a stop string
        self._tokenizer = tokenizer
        self._continues = continues
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._kept_marks = kept = markers.marks if markers else {}
        self._spellings = {
            ord(mark): "" if token in self._skipped else tokenizer.decode([token]) for token, mark in kept.items()
        }
        self._unstoppable = params.min_tokens  # tokens still to come within which a stop string does not count
        self._stops, self._marks = _with_marks(params.stop, tokenizer, kept) if params.stop else ((), {})
        self._unmarked = dict.fromkeys(map(ord, self._marks.values()))
        self._stop_reach = max(map(len, params.stop), default=1) - 1
        self._held_tokens: list[int] = []  # since the last one that ended on a whole character
        self._taken = 0  # characters of their text already passed on
        self._held_text = ""  # could be the start of a stop string

    def whole(self, tokens: Sequence[int]) -> str:
        """All the text at once, for a reply without stop strings that nobody watched."""
        text = self._tokenizer.decode([token for token in tokens if token not in self._skipped], self._continues)
        if _INCOMPLETE not in text:
            return text
        # Decoded at once, a character that is cut short can take its whole neighbours with it.
        return "".join(map(self.push, tokens)) + self.flush()

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        if self._stops:
            self._unstoppable -= 1
        if token in self._kept_marks:
            return self._before_stop(self._broken_character() + self._kept_marks[token])
        if token in self._skipped:
            return self._before_stop(self._marks[token]) if token in self._marks else ""
        text = self._complete_characters(token)
        return self._before_stop(text) if self._stops else text

    def flush(self) -> str:
        """What is still held back when the reply ends."""
        if self.stopped:
            return ""
        return self._before_stop(self._decode_held()[self._taken :]) + self._shown(self._held_text)

    def visible(self, marked: str) -> str:
        return marked if marked.isascii() else marked.translate(self._spellings)

    @property
    def is_mid_character(self) -> bool:
        return bool(self._held_tokens)

    def _broken_character(self) -> str:
        """What is held when a marker comes."""
        text = self._decode_held()[self._taken :] if self._held_tokens else ""
        self._held_tokens, self._taken, self._continues = [], 0, True
        return text

    def _complete_characters(self, token: int) -> str:
        if self._continues and not self._held_tokens:
            piece = self._tokenizer.piece(token)
            if not piece.endswith(_INCOMPLETE):
                return piece

        self._held_tokens.append(token)
        text, taken = self._decode_held(), self._taken
        if not text.endswith(_INCOMPLETE):
            self._held_tokens, self._taken, self._continues = [], 0, True
            return text[taken:]
        if len(self._held_tokens) > _MAX_HELD_TOKENS:  # a run of broken bytes must not be decoded again and again
            del self._held_tokens[:-_CHARACTER_TOKENS]
            self._taken = len(self._decode_held()) - 1
            return text[taken:-1]
        self._taken = max(taken, len(text.rstrip(_INCOMPLETE)))
        return text[taken : self._taken]

    def _decode_held(self) -> str:
        return self._tokenizer.decode(self._held_tokens, self._continues)

    def _before_stop(self, text: str) -> str:
        seen, text = len(self._held_text), self._held_text + text
        # One that lies wholly in the held text came too early to count.
        found = [at for stop in self._stops if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0]
        if found and self._unstoppable < 0:
            self.stopped, self._held_text = True, ""
            return self._shown(text[: min(found)])
        final = max(0, len(text) - self._stop_reach)
        self._held_text = text[final:]
        return self._shown(text[:final])

    def _shown(self, text: str) -> str:
        return text.translate(self._unmarked) if self._unmarked else text


def _with_marks(
    stops: Sequence[str], tokenizer: Tokenizer, kept: Mapping[int, str]
) -> tuple[Sequence[str], dict[int, str]]:
    """A skipped token has no text, so one that a stop string spells gets a mark: a character that no text holds.

    Returns the stop strings, both as given and with marks, and the mark of each such token. `kept` are marks
    that the text has anyway.
    """
    marked, marks = list(stops), dict[int, str]()
    for token, mark in kept.items():
        text = tokenizer.decode([token])
        is_text = token not in tokenizer.special_ids
        marked = [stop.replace(text, mark) for stop in marked] + [mark for stop in stops if is_text and stop in text]
    for token, text in tokenizer.special_tokens_in(tuple(stops)):
        marks[token] = chr(_FIRST_SURROGATE + len(marks))
        marked = [stop.replace(text, marks[token]) for stop in marked]
    return list(dict.fromkeys([*stops, *marked])), marks
