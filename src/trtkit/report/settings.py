"""The settings in which two models differ, of those that may change their arithmetic."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from trtkit.model.spec import ModelSpec
from trtkit.storage.manifest import Manifest

# Without a family, every other key of config.json counts.
_INERT_KEYS = re.compile(
    r"_\w+|\w+_token_id|(torch_)?dtype|use_cache|transformers_version|quantization_config|tie_word_embeddings"
)


class Difference(NamedTuple):
    setting: str
    expected: object
    found: object

    def __str__(self) -> str:
        return f"{self.setting} is {self.found} instead of {self.expected}"


def differences(source: Manifest, candidate: Manifest) -> Iterator[Difference]:
    if isinstance(source.spec, ModelSpec) and isinstance(candidate.spec, ModelSpec):
        found = asdict(candidate.spec)
        for name, expected in asdict(source.spec).items():
            if name not in ("tied_head", "family") and found[name] != expected:
                yield Difference(name, expected, found[name])
    else:
        yield from _in_configs(source.source_config, candidate.source_config, "")


def _in_configs(source: Mapping[str, Any], candidate: Mapping[str, Any], prefix: str) -> Iterator[Difference]:
    """Keys that only one has are passed over, as each release of transformers writes out other defaults."""
    for key, expected in source.items():
        found = candidate.get(key)
        if isinstance(expected, Mapping) and isinstance(found, Mapping) and not _INERT_KEYS.fullmatch(key):
            yield from _in_configs(expected, found, f"{prefix}{key}.")
        elif None not in (expected, found) and found != expected and not _INERT_KEYS.fullmatch(key):
            yield Difference(prefix + key, expected, found)
