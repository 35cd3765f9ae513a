"""Opens an engine's folder, whatever its backend. Nothing is built here: `LLM` adds that, and the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trtkit.build import backends
from trtkit.build.backend import Backend
from trtkit.errors import TrtkitError
from trtkit.model.kv_format import KvFormat
from trtkit.model.limits import Limits
from trtkit.model.lora import Lora
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.config import EngineConfig
from trtkit.runtime.device import device_for, kv_format_for, limits_for, open_engine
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
    config.demands.check_met_by(stored)
    device = device_for(stored, config.device, has_loras=bool(config.loras))
    on_cpu_kernels = backends.backend_of(stored).packs_weights and device == "cpu"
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
        engine = open_stored(stored, config, device, ends)
        on_failure.callback(engine.close)
        if config.speculates and isinstance(engine, Engine) and not engine.can_speculate:
            raise TrtkitError(
                "This model's cache cannot drop a rejected draft token. Leave out --draft and --prompt-lookup."
            )
        on_failure.pop_all()
    if isinstance(engine, Engine) and (prompt_lookup or drafter):
        engine.speculator = Speculator(prompt_lookup, drafter)
    return LoadedEngine(stored, engine, tokenizer, device)


def open_stored(stored: EngineFolder, config: EngineConfig, device: str, end_tokens: Iterable[int] = ()) -> BaseEngine:
    """The engine alone, without a tokenizer or speculation. `device` comes from `device_for`."""
    limits, kv_format = limits_for(stored, config.limits), kv_format_for(stored, config.kv_cache)
    loras = loras_for(stored, config)
    engine = OPENERS[backends.backend_of(stored)](
        _Opening(stored, config, device, limits, kv_format, end_tokens, loras)
    )
    engine.lora_ids = {lora.name: lora_id for lora_id, lora in enumerate(loras, 1)}
    return engine


def loras_for(stored: EngineFolder, config: EngineConfig) -> Sequence[Lora]:
    """Refuses adapters that this engine cannot apply."""
    if not config.loras:
        return ()
    from trtkit.runtime.lora import read_loras

    return read_loras(stored, config)


class _Opening(NamedTuple):
    stored: EngineFolder
    config: EngineConfig
    device: str
    limits: Limits
    kv_format: KvFormat
    end_tokens: Iterable[int]
    loras: Sequence[Lora]


def _open_native(opening: _Opening) -> BaseEngine:
    stored, config, device = opening.stored, opening.config, opening.device
    return open_engine(
        stored.manifest.family_spec,
        stored.mapped_weights if device == "cuda" else stored.weights,  # a GPU keeps its own copy
        opening.limits,
        device,
        end_tokens=opening.end_tokens,
        kv_format=opening.kv_format,
        kv_cache_tokens=config.kv_cache_tokens,
        threads=config.threads,
        loras=opening.loras,
    )


def _open_graph(opening: _Opening) -> BaseEngine:
    from trtkit.runtime.executors.graph_loading import open_graph_executor

    stored, config, limits = opening.stored, opening.config, opening.limits
    executor = open_graph_executor(stored, limits, kv_cache_tokens=config.kv_cache_tokens, threads=config.threads)
    return Engine(executor, limits, vocab_size=stored.spec.vocab_size, end_tokens=opening.end_tokens)


def _open_on_transformers(opening: _Opening) -> BaseEngine:
    from trtkit.runtime.transformers.loading import open_stored_engine

    return open_stored_engine(
        opening.stored,
        opening.limits,
        opening.device,
        end_tokens=opening.end_tokens,
        kv_cache_tokens=opening.config.kv_cache_tokens,
        threads=opening.config.threads,
    )


def _open_on_trtllm(opening: _Opening) -> BaseEngine:
    from trtkit.runtime.trtllm.engine import TrtllmEngine

    stored, limits, config = opening.stored, opening.limits, opening.config
    return TrtllmEngine(
        stored, limits, config, end_tokens=opening.end_tokens, kv_format=opening.kv_format, loras=opening.loras
    )


# The other half of each `Backend`. It is here because `build` lies below the runtime.
OPENERS: dict[Backend, Callable[[_Opening], BaseEngine]] = {
    backends.NATIVE: _open_native,
    backends.TRTLLM: _open_on_trtllm,
    backends.TRTLLM_PYTORCH: _open_on_trtllm,
    backends.TENSORRT: _open_graph,
    backends.ONNX: _open_graph,
    backends.TRANSFORMERS: _open_on_transformers,
}
