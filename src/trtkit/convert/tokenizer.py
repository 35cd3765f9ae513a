"""Makes tokenizer.json, the only form of a tokenizer that the runtime reads, for older models that lack it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from trtkit.model.files import read_json, write_json
from trtkit.progress import note

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def add_tokenizer_json(sources: Sequence[Path], target: Path) -> None:
    """From the last of `sources` that has a tokenizer."""
    source = next((path for path in reversed(sources) if any((path / name).is_file() for name in _VOCABULARIES)), None)
    if source is None or (source / "tokenizer.json").is_file():
        return
    settings = source / "tokenizer_config.json"
    if settings.is_file() and read_json(settings).get("auto_map"):
        note("The tokenizer needs the model's own code, which trtkit never runs. The model will take only token ids.")
        return
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, local_files_only=True)
        text = tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # each tokenizer class fails in its own way
        reason = " ".join(str(error).split())[:300]
        note(f"The model has no tokenizer.json and none could be made, so it will take only token ids: {reason}")
        return
    (target / "tokenizer.json").write_text(text, encoding="utf-8")
    if not settings.is_file():
        # Without this file, only the tokenizer's class knew its special tokens.
        write_json(target / settings.name, tokenizer.special_tokens_map)
