"""Opens an engine's folder, whatever its backend. Nothing is built here: `LLM` adds that, and the cache."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtkit.model.kv_format import KvFormat
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.config import EngineConfig
from trtkit.runtime.device import device_for, open_stored
from trtkit.runtime.engine import Engine
from trtkit.runtime.speculative.planner import Speculator
from trtkit.runtime.text.tokenizer import Tokenizer, end_tokens
from trtkit.storage.engine_folder import EngineFolder

if TYPE_CHECKING:
    from trtkit.runtime.speculative.draft_model import DraftModel

# From the main model's folder and tokenizer, and the device.
DraftOpener = Callable[[EngineFolder, Tokenizer | None, str], "DraftModel"]


@dataclass(frozen=True)
class LoadedEngine:
    stored: EngineFolder
    engine: BaseEngine
    tokenizer: Tokenizer | None
    device: str  # "cpu" or "cuda"

    def __enter__(self) -> LoadedEngine:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()


def open_folder(folder: Path, **options: Any) -> LoadedEngine:
    """`options` are those of `EngineConfig` that apply to an engine that is already built."""
    config = EngineConfig(folder, **options)
    config.refuse(("quant", "layers", "backend", "draft"), "open_folder")
    return load_engine(EngineFolder(folder), config)


def load_engine(stored: EngineFolder, config: EngineConfig, open_draft: DraftOpener | None = None) -> LoadedEngine:
    device = device_for(stored, config.device)
    on_cpu_kernels = (stored.backend, device) == ("native", "cpu")
    if on_cpu_kernels:
        stored.prefetch_weights()  # while the tokenizer loads
    tokenizer = Tokenizer(stored.folder) if (stored.folder / "tokenizer.json").exists() else None
    ends = end_tokens(stored.folder, tokenizer)
    prompt_lookup = on_cpu_kernels if config.prompt_lookup is None else config.prompt_lookup
    with ExitStack() as on_failure:
        # The draft comes first, since the main model's KV cache takes what is left of a GPU.
        drafter = open_draft(stored, tokenizer, device) if open_draft else None
        if drafter:
            on_failure.callback(drafter.close)
        engine = open_stored(
            stored,
            config.limits,
            device,
            end_tokens=ends,
            logits=config.logits,
            kv_format=KvFormat(config.kv_cache),
            kv_cache_tokens=config.kv_cache_tokens,
            threads=config.threads,
        )
        on_failure.pop_all()
    if isinstance(engine, Engine) and (prompt_lookup or drafter):
        engine.speculator = Speculator(prompt_lookup, drafter)
    return LoadedEngine(stored, engine, tokenizer, device)
