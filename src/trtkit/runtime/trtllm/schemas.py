"""JSON schemas on TensorRT-LLM's PyTorch backend, which follows them with llguidance, as trtkit's own scheduler does.

So a schema has been compiled within trtkit's limits of time and memory before it gets there.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def schema_options(folder: Path, vocab_size: int, end_tokens: Iterable[int]) -> dict[str, Any]:
    """The keywords of its `LLM`. None where llguidance cannot read the tokenizer, which would stop the start."""
    from llguidance import LLTokenizer
    from transformers import PreTrainedTokenizerFast

    file, ends = folder / "tokenizer.json", [token for token in end_tokens if 0 <= token < vocab_size]
    if not (ends and file.exists()):
        return {}
    # trtkit's own file, since its loader would ask AutoTokenizer. It lets a value end only with this one token.
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file))
    if len(tokenizer) > vocab_size or (end := tokenizer.convert_ids_to_tokens(min(ends))) is None:
        return {}
    tokenizer.eos_token = end
    try:
        LLTokenizer(tokenizer.backend_tokenizer.to_str(), vocab_size, min(ends), slices=[])
    except ValueError:
        return {}
    return {"guided_decoding_backend": "llguidance", "tokenizer": tokenizer, "skip_tokenizer_init": False}


def with_layout(schema: Mapping[str, Any]) -> dict[str, Any]:
    """TensorRT-LLM passes no options to llguidance, which also reads them from the schema."""
    from trtkit.runtime.guided.lark import json_options

    own = schema.get("x-guidance")
    return {**schema, "x-guidance": {**json_options(), **(own if isinstance(own, Mapping) else {})}}
