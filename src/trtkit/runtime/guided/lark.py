"""Writes a grammar in llguidance's dialect of Lark. A user's text goes into it only through these escapes."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.runtime.tools.markers import ID, ID_PATTERN, NAME

ANY_TEXT = "/(?s:.*)/"
MAX_GRAMMAR_CHARACTERS = 2**22
# Of the writing thread's CPU time. The size is no bound, since a small schema can unfold into one rule many times.
MAX_WRITING_SECONDS = 2.0


class Lark:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` are those of the marks."""
        self._token_ids = token_ids
        self._names: dict[tuple[str, str], str] = {}
        self._literals = {"": ""}
        self._lines: list[str] = []
        self._size = 0
        self._deadline = time.thread_time() + MAX_WRITING_SECONDS

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._size += len(self._lines[-1])
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise TrtkitError(f"The grammar has over {MAX_GRAMMAR_CHARACTERS:,} characters. Send fewer tools.")

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", " | ".join(body or '""' for body in dict.fromkeys(alternatives)))

    def lexeme(self, body: str) -> str:
        """It takes all the text that it can, and gives none back."""
        return self._named("LEXEME", body)

    def json(self, schema_text: str) -> str:
        return self._named("rule", f"%json {schema_text}")

    def literal(self, marked: str, name: str = "") -> str:
        """A lexeme for each character, so that literals which begin alike cannot take text from each other."""
        if (marked := marked.replace(NAME, name)) not in self._literals:
            self._literals[marked] = self.rule(" ".join(map(self._character, marked)))
        return self._literals[marked]

    def _character(self, character: str) -> str:
        if character in self._token_ids:
            return f"<[{self._token_ids[character]}]>"
        return f"/{ID_PATTERN}/" if character == ID else string(character)

    def _named(self, kind: str, body: str) -> str:
        if time.thread_time() > self._deadline:
            raise TrtkitError(
                f"The grammar takes over {MAX_WRITING_SECONDS:g} s to write. Send fewer or simpler tools."
            )
        if (kind, body) not in self._names:
            self._names[kind, body] = f"{kind}{len(self._names)}"
            self.define(self._names[kind, body], body)
        return self._names[kind, body]


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """For a whole text. Each character that could end the literal is escaped."""

    def escaped(found: re.Match[str]) -> str:
        if found[0] == "\\":
            raise TrtkitError(f"The regex {pattern!r:.100} ends in a lone backslash.")
        return f"\\x{ord(found[0][-1]):02x}" if found[0][-1] in "/\r\n" else found[0]

    return "/" + (re.sub(r"\\.?|[/\r\n]", escaped, pattern, flags=re.DOTALL) or "(?:)") + "/"


def text_without(inside: Iterable[str] = (), at_start: Iterable[str] = (), text: str = ANY_TEXT) -> str:
    """All three are parts of a lexeme."""
    excluded = [*(f"{ANY_TEXT} {part}" for part in inside), *at_start]
    return "(" + " & ".join([f"({text})", *(f"~({part} {ANY_TEXT})" for part in dict.fromkeys(excluded))]) + ")"


def json_options(is_compact: bool = False, is_strict: bool = True) -> dict[str, Any]:
    """Given free whitespace, a model that is unsure what to write next can write spaces until its length limit."""
    space = "" if is_compact else " "
    options = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
    return options if is_strict else options | {"lenient": True, "coerce_one_of": True}
