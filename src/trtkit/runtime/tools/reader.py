"""Reads text that is still arriving. Each method is a generator, which yields when it needs more."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

import regex

from trtkit.runtime.tools.markers import ID, ID_PATTERN

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

_compiled = lru_cache(maxsize=1024)(regex.compile)


class Unreadable(Exception):
    """The text ended, or went another way, where something was due."""


def exactly(literal: str) -> str:
    """The pattern for a literal of a format."""
    return str(regex.escape(literal, special_only=True)).replace(ID, ID_PATTERN)


class Reader:
    """It keeps only what could be the start of a pattern, so no text is searched twice but for that."""

    def __init__(self, text: str = "", has_ended: bool = False) -> None:
        self.text, self.has_ended = text, has_ended

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        while len(self.text) < count:
            if self.has_ended:
                raise Unreadable
            yield
        return self.text[:count]

    def one_of(self, patterns: Sequence[str], consumes: bool = True) -> Reading[int | None]:
        """The index of the longest that comes next, if any does."""
        alive = dict(enumerate(map(_compiled, patterns)))
        while True:
            found = {index: match for index in alive if (match := alive[index].match(self.text, partial=True))}
            if self.has_ended or not any(match.partial for match in found.values()):
                break
            alive = {index: alive[index] for index in found}
            yield
        lengths = {index: match.end() for index, match in found.items() if not match.partial}
        best = max(lengths, key=lengths.__getitem__, default=None)
        if consumes and best is not None:
            self.take(lengths[best])
        return best

    def expect(self, patterns: Sequence[str]) -> Reading[int]:
        if (index := (yield from self.one_of(patterns))) is None:
            raise Unreadable
        return index

    def until(self, pattern: str, emit: Callable[[str], object]) -> Reading[bool]:
        """Passes on the text before the pattern, which stays unread. False if the text ends first."""
        search = _compiled(pattern).search
        while True:
            found = search(self.text, partial=not self.has_ended)
            if before := self.take(found.start() if found else len(self.text)):
                emit(before)
            if self.has_ended or (found and not found.partial):
                return found is not None
            yield

    def word(self, end_pattern: str) -> Reading[str]:
        parts: list[str] = []
        yield from self.until(end_pattern, parts.append)
        return "".join(parts)
