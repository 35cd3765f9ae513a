"""The adapters that an engine is opened with."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtkit.build.backends import backend_of
from trtkit.build.build_input import BuildInput
from trtkit.convert.unmerged_lora import LoraReader
from trtkit.model.lora import Lora
from trtkit.progress import note
from trtkit.runtime.config import EngineConfig
from trtkit.storage.auto_tokenizer import RESOLVED, TOKENIZER_CONFIG
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.files import read_json

_TEMPLATE = "chat_template.jinja"


def read_loras(stored: EngineFolder, config: EngineConfig) -> list[Lora]:
    """In the order of their ids. Only the files' headers are read here."""
    config.demands.check_met_by(stored)
    if (backend := backend_of(stored)).runs_on_trtllm:
        subject = BuildInput.stored_in(stored.folder, stored.manifest)
        subject = replace(subject, layout=replace(subject.layout, **config.split))
        if obstacle := backend.unsupported_lora(subject, config.demands):
            raise obstacle.error()
    reader, adapters = LoraReader(stored), config.adapters
    loras = [reader.read(name, adapter) for name, adapter in adapters.items()]
    resolved = stored.folder / RESOLVED
    templates = read_json(resolved)["chat_templates"].values() if resolved.is_file() else ()
    for name, adapter in adapters.items():
        if (own := _chat_template(adapter.folder)) and own.split() not in [text.split() for text in templates]:
            note(
                f"The adapter {name} was saved with another chat template than its base model's, which all adapters "
                "share. To use its own, merge it with `trtkit quantize --lora`, or serve with --chat-template."
            )
    return loras


def _chat_template(folder: Path) -> str | None:
    if (folder / _TEMPLATE).is_file():
        return (folder / _TEMPLATE).read_text("utf-8-sig", "replace")
    settings = read_json(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).is_file() else {}
    return template if isinstance(template := settings.get("chat_template"), str) else None
