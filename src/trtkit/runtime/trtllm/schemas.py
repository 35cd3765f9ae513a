"""Schemas and other grammars on TensorRT-LLM's PyTorch backend, which follows them with llguidance, as trtkit does.

So a grammar has been compiled within trtkit's limits of time and memory before it gets there.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtkit.storage.auto_tokenizer import RESOLVED
from trtkit.storage.files import read_json


def schema_options(folder: Path, vocab_size: int, end_tokens: Iterable[int]) -> dict[str, Any]:
    """The keywords of its `LLM`. None where llguidance cannot read the tokenizer, which would stop the start."""
    from llguidance import LLTokenizer
    from transformers import PreTrainedTokenizerFast

    file, ends = folder / "tokenizer.json", [token for token in end_tokens if 0 <= token < vocab_size]
    if not (ends and file.exists()):
        return {}
    # trtkit's own file, since its loader would ask AutoTokenizer.
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file))
    # It lets a reply end only with one token, which must be the one that a chat model ends its turn with.
    named = read_json(folder / RESOLVED)["special_tokens"].get("eos_token") if (folder / RESOLVED).is_file() else None
    own_end = tokenizer.backend_tokenizer.token_to_id(named) if named else None
    end_id = own_end if own_end in ends else min(ends)
    if len(tokenizer) > vocab_size or (end := tokenizer.convert_ids_to_tokens(end_id)) is None:
        return {}
    tokenizer.eos_token = end
    try:
        LLTokenizer(tokenizer.backend_tokenizer.to_str(), vocab_size, end_id, slices=[])
    except ValueError:
        return {}
    return {"guided_decoding_backend": "llguidance", "tokenizer": tokenizer, "skip_tokenizer_init": False}
