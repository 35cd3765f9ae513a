"""The tokenizer, chat-template and generation files, which travel with the weights through every stage."""

from __future__ import annotations

import shutil
from pathlib import Path

from trtkit.model.files import read_json, refuse_lfs_pointer, write_json

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def copy_text_files(source: Path, target: Path, *overrides: Path) -> None:
    """Copies from a model folder, then from each of `overrides`. `target` always gets a generation_config.json."""
    generation = {}
    for folder in (source, *overrides):
        if folder != source and (folder / "tokenizer_config.json").is_file():
            # A template left from the base model would outrank the one inside this file.
            for stale in target.glob("chat_template.*"):
                stale.unlink()
        for name in TOKENIZER_FILES:
            if (folder / name).is_file():
                refuse_lfs_pointer(folder / name)
                shutil.copyfile(folder / name, target / name)
        if (folder / GENERATION_CONFIG).is_file():
            generation = read_json(folder / GENERATION_CONFIG)
    config = read_json(source / "config.json") if (source / "config.json").is_file() else {}
    for fields in (config, config.get("text_config") or {}):
        for key in _SPECIAL_TOKENS:
            if generation.get(key) is None and fields.get(key) is not None:
                generation[key] = fields[key]
    write_json(target / GENERATION_CONFIG, generation)
