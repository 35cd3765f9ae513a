"""JSON that is made a little at a time, or padded, and the spelling of tokens in it."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from pydantic_core import to_json

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_PADDED_TO = 64  # bytes, of which an obfuscated chunk's size is a multiple


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


def spelled(data: bytes) -> str:
    """Parts of a character are spelled as OpenAI spells them, so that no two of them look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def obfuscated(chunk: Json) -> bytes:
    missing = -len(to_json(chunk | {"obfuscation": ""})) % _PADDED_TO
    return to_json(chunk | {"obfuscation": secrets.token_hex(_PADDED_TO)[:missing]})


def json_parts(value: Any) -> Iterator[bytes]:
    """A generator becomes an array, whose entries are made only as they are wanted."""
    if isinstance(value, GeneratorType):
        yield b"["
        for number, entry in enumerate(value):
            yield b"," if number else b""
            yield from json_parts(entry)
        yield b"]"
    elif _has_generator(value):
        for number, (name, entry) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if number else b"{", to_json(name))
            yield from json_parts(entry)
        yield b"}"
    else:
        yield to_json(value)


def _has_generator(value: Any) -> bool:
    return isinstance(value, dict) and any(
        isinstance(entry, GeneratorType) or _has_generator(entry) for entry in value.values()
    )
