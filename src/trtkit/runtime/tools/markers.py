"""Marked text, in which a control token is one character, so that it differs from the same letters spelled out."""

from __future__ import annotations

import re
from collections.abc import Mapping

# These stand in a format's literals for the function's name where it is repeated, and for a call's id.
NAME, ID = "\ufdd0", "\ufdd1"
ID_PATTERN = "[A-Za-z0-9]{9}"
MAX_SPACE = 4  # characters of whitespace before a marker that count as part of it

_FIRST_MARK = 0xDC00  # surrogates, which no decoded text holds
_NOT_TEXT = re.compile(f"[\udc00-\udfff{NAME}{ID}]")
_MAX_LEAD = 2


class Markers:
    """Gives each control token a mark when it first meets it."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens
        self.marks: dict[int, str] = {}  # by token id
        self.token_ids: dict[str, int] = {}  # by mark
        self._spellings: dict[int, str] = {}

    def marked(self, text: str) -> str:
        present = sorted((token for token in self._control_tokens if token in text), key=len, reverse=True)
        return re.sub("|".join(map(re.escape, present)), self._mark, text) if present else text

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)

    def _mark(self, found: re.Match[str]) -> str:
        if (token := self._control_tokens[found[0]]) not in self.marks:
            mark = self.marks[token] = chr(_FIRST_MARK + len(self.marks))
            self.token_ids[mark], self._spellings[ord(mark)] = token, found[0]
        return self.marks[token]


def leading_text(literal: str) -> str:
    """Up to its first mark or placeholder."""
    return _NOT_TEXT.split(literal, maxsplit=1)[0]


def split_trigger(literal: str) -> tuple[str, str, str]:
    """A literal as the text that may lead up to it, the token or tag that shows it has begun, and the rest."""
    text = leading_text(literal)
    if text != literal and len(text) <= _MAX_LEAD:
        return text, literal[len(text)], literal[len(text) + 1 :]
    tag = re.match(r"[^>\]]*.?", text)
    assert tag
    return "", tag[0], literal[tag.end() :]


def ending(literal: str) -> str:
    """As much of a literal as it takes to end a string without quotes. Any less stays in the string."""
    literal = literal.lstrip()
    text = leading_text(literal)
    return text if len(text) > _MAX_LEAD else literal[: len(text) + 1]
