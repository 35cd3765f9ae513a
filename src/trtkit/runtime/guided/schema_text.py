"""A JSON schema as text, within the limits that need no compiling."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from trtkit.errors import TrtkitError

MAX_SCHEMA_BYTES = 2**20
MAX_REFERENCES = 1000  # different ones: llguidance follows a chain of them on its stack
SCHEMA = "JSON schema"

_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False)
_REFERENCE = re.compile(r'"\$ref":"([^"]*)"')
_LONG_NUMBER = re.compile("[0-9]{16}")


def schema_text(schema: Mapping[str, Any], subject: str = SCHEMA) -> str:
    parts, size = [], 0
    try:
        for part in _ENCODER.iterencode(dict(schema)):  # `json.dumps` would hold up other threads to the end
            parts.append(part)
            if (size := size + len(part.encode())) > MAX_SCHEMA_BYTES:
                raise ValueError(f"it is over the limit of {MAX_SCHEMA_BYTES:,} bytes.")
        text = "".join(parts)
        if _LONG_NUMBER.search(text):
            json.loads(text, object_hook=_check_constants)
    except (TypeError, ValueError, RecursionError) as error:
        raise unfit(subject, str(error)) from None
    if (references := len(set(_REFERENCE.findall(text)))) > MAX_REFERENCES:
        raise unfit(subject, f"it has {references:,} different $refs, and the limit is {MAX_REFERENCES:,}.")
    return text


def unfit(subject: str, reason: str) -> TrtkitError:
    lines = reason.strip().splitlines() or [""]
    # The reason for a bad regex follows a copy of it, and a place in our grammar would tell the user nothing.
    cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    return TrtkitError(f"The {subject} cannot be enforced: {re.sub(r'^at [0-9]+[(][0-9]+[)]: ', '', cause):.300}")


def _check_constants(schema: dict[str, Any]) -> None:
    """llguidance keeps numbers as doubles, and would write a 64-bit id as a round number near it."""
    values = [schema.get("const"), schema.get("enum")]
    while values:
        if isinstance(value := values.pop(), list):
            values += value
        elif isinstance(value, int) and abs(value) > 2**53:
            raise ValueError(f"{value} in an enum or const is too large to be written exactly. Make it a string.")
