"""Reads a file of requests: plain text with a prompt a line, or JSON Lines."""

from __future__ import annotations

import io
import sys
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.prompts import prompt_key
from trtkit.storage.json_values import JSON_START, JSON_SUFFIXES, json_values

STDIN = Path("-")
MAX_BYTES = 2**28
# By key, the field that it sets. Evaluation files have "choices" as data, so two go by the names of vLLM's server.
_RENAMED = {"choices": "guided_choice", "regex": "guided_regex"}
_SAMPLING_KEYS = {_RENAMED.get(field.name, field.name): field.name for field in fields(SamplingParams)}


@dataclass(frozen=True)
class Entry:
    prompt: dict[str, Any]
    params: SamplingParams


def read_text(path: Path, content: str = "prompt") -> str:
    name = "The standard input" if path == STDIN else path
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise TrtkitError(f"{name} is larger than {MAX_BYTES >> 20} MiB. Split it, and run each part.")
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as error:
        raise TrtkitError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise TrtkitError(f"{name} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise TrtkitError(f"{name} is not UTF-8 text (it holds a zero byte). Save it as UTF-8.")
    if not text.strip():
        raise TrtkitError(f"{name} holds no {content}.")
    return text


def read_entries(path: Path, params: SamplingParams) -> list[Entry]:
    """A JSON line may set any field of `params` for itself. Its other keys, such as an id, are left alone."""
    text = read_text(path)
    if path.suffix.lower() not in JSON_SUFFIXES and not JSON_START.match(text):
        return [Entry({"prompt": line.strip()}, params) for line in text.split("\n") if line.strip()]

    entries = []
    for line, value in json_values(io.StringIO(text), path):
        try:
            entries.append(_entry(value, params))
        except TrtkitError as error:
            raise TrtkitError(f"{path}, line {line} (request {len(entries) + 1}): {error}") from None
    if not entries:
        raise TrtkitError(f"{path} holds no prompt.")
    return entries


def _entry(value: Any, params: SamplingParams) -> Entry:
    if not isinstance(value, dict):
        raise TrtkitError('Each request is an object, such as {"prompt": "Hello"}.')
    prompt_key(value)
    own = {name: value[key] for key, name in _SAMPLING_KEYS.items() if value.get(key) is not None}
    return Entry(value, replace(params, **own) if own else params)
