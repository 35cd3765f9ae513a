"""Reads JSON Lines by values instead of lines, so that indented objects, and one array of them all, read the same."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from trtkit.errors import TrtkitError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
JSON_START = re.compile(r'[\s\[]*\{\s*"')
MAX_VALUE_CHARACTERS = 2**28
_PIECE_CHARACTERS = 2**16
_NEXT_VALUE = re.compile(r"\S")


def json_values(file: TextIO, name: object) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it, or its array, begins. It reads little further than the values that are taken."""
    decoder, text, end, line = json.JSONDecoder(), "", 0, 1
    while True:
        start = found.start() if (found := _NEXT_VALUE.search(text, end)) else len(text)
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # What has been read ends with a line, so an error before its end is not for want of more.
            is_cut = not text[error.pos :].strip()
            if len(text) - start > MAX_VALUE_CHARACTERS:
                raise TrtkitError(f"{name}, line {line}: a value is over {MAX_VALUE_CHARACTERS >> 20} MiB.") from None
            if is_cut and (more := file.read(max(_PIECE_CHARACTERS, len(text) - start))):
                text, end = text[start:] + more + file.readline(MAX_VALUE_CHARACTERS), 0
                continue
            if not found:
                return
            line += text.count("\n", start, error.pos)
            raise TrtkitError(f"{name} is not valid JSON Lines: {error.msg}, in line {line}.") from None
        except (ValueError, RecursionError) as error:
            raise TrtkitError(f"{name} is not valid JSON Lines: {error}, in line {line}.") from None
        yield from ((line, item) for item in (value if isinstance(value, list) else [value]))
        line += text.count("\n", start, end)
