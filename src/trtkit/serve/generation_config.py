"""The sampling settings that a model's authors chose, for requests that are silent."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.progress import note
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.params import SamplingParams
from trtkit.storage.auto_tokenizer import read_optional
from trtkit.storage.text_files import GENERATION_CONFIG

# Those that vLLM reads, which does not heed `do_sample`.
_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_FIELDS = {**{name: name for name in _SAME_NAME}, "max_new_tokens": "max_tokens"}


def sampling_defaults(folder: Path, engine: BaseEngine) -> dict[str, Any]:
    """Keywords of `SamplingParams`. One that the engine lacks is left out, or it would refuse every request."""
    path, defaults = folder / GENERATION_CONFIG, {}
    config = read_optional(path)
    for key, name in _FIELDS.items():
        if (value := config.get(key)) is None:
            continue
        try:
            params = SamplingParams(**{name: value})
        except TrtkitError as error:
            raise TrtkitError(f"{path}: {error} Mend its {key}, or give --no-generation-config.") from None
        try:
            engine.prepare([0], params)
        except TrtkitError as error:
            note(f"The {key} in {GENERATION_CONFIG} is not used. {error}")
        else:
            defaults[name] = value
    return defaults
