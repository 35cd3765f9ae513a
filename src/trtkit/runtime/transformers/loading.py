"""Opens a model on the transformers backend: reads it, checks what its cache gets right, and sizes the cache."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from trtkit.convert.model import Model, open_tree
from trtkit.errors import TrtkitError
from trtkit.kernels.cpu.jit.cores import default_threads
from trtkit.memory import available_memory
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.progress import note
from trtkit.runtime.engine import Engine
from trtkit.runtime.executors.cpu import MAX_STEP_TOKENS
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.transformers.batching import PADDING_FACTOR, PADDING_SLACK, CacheAbilities
from trtkit.runtime.transformers.executor import TransformersExecutor, running_torch
from trtkit.runtime.transformers.findings import findings_for
from trtkit.runtime.transformers.model_calls import ModelCalls
from trtkit.runtime.transformers.parameters import Parameters
from trtkit.runtime.transformers.self_check import CacheFindings
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.source import locate

_MAX_GPU_STEP_TOKENS = 2048  # a step's attention masks and activations must fit beside the cache
_CACHE_SHARE = 0.7  # of the memory that the weights leave
_MAX_IDLE_BYTES = 512 * 2**20  # kept for prefix reuse alone
_COPIES = 2  # a batch's cache is gathered before the old one is freed


def open_stored_engine(stored: EngineFolder, limits: Limits, device: str, **options: Any) -> Engine:
    engine = open_transformers_engine(open_tree(locate(stored.folder)), limits, device, **options)
    assert isinstance(engine.executor, TransformersExecutor)
    note(f"The transformers backend is the slow path.{_drawback(engine.executor.abilities)}")
    return engine


def open_transformers_engine(
    model: Model,
    limits: Limits,
    device: str = "cpu",
    *,
    end_tokens: Iterable[int] = (),
    kv_cache_tokens: int | None = None,
    threads: int | None = None,
) -> Engine:
    """`model` is one that `open_tree` gave. A CPU computes in float32, and a GPU in the model's own type."""
    place, on_gpu = torch.device(device), device == "cuda"
    dtype = getattr(torch, model.manifest.dtype) if on_gpu else torch.float32
    threads = threads or min(torch.get_num_threads(), default_threads())
    assert model.tree
    _check_length(model.tree.config, limits.max_seq_len)
    _check_room(model, place)
    with running_torch(threads):
        parameters = Parameters(model, place, dtype, threads)
        findings = findings_for(parameters, model.manifest)
        gc.collect()  # the network that was checked
        calls = ModelCalls(parameters.network(parameters.config, dtype), parameters.outline.head, place)

    step_tokens = min(limits.max_num_tokens, _MAX_GPU_STEP_TOKENS if on_gpu else MAX_STEP_TOKENS)
    limits, pool = _sized(replace(limits, max_num_tokens=step_tokens), findings, place, dtype, kv_cache_tokens)
    executor = TransformersExecutor(calls, findings.abilities, pool, step_tokens, threads)
    return Engine(executor, limits, vocab_size=parameters.outline.vocab_size, end_tokens=end_tokens)


def _drawback(abilities: CacheAbilities) -> str:
    if abilities.convention is None:
        return " This model's cache does not give the right logits, so every token computes its whole sequence again."
    if not abilities.pads:
        return f" This model's requests {'share steps only at equal lengths' if abilities.stacks else 'take turns'}."
    return ""


def _check_length(fields: Mapping[str, Any], length: int, trained: int | None = None) -> None:
    """Past its original length LongRoPE changes its factors for a whole batch, and not for what is cached."""
    trained = fields.get("original_max_position_embeddings") or trained
    if {"longrope", "su"} & {str(fields.get("rope_type")), str(fields.get("type"))} and trained and length > trained:
        raise TrtkitError(
            f"Past {trained:,} tokens, transformers gives this model replies that depend on its batch and its cache. "
            f"Use --max-seq-len {trained}."
        )
    for value in fields.values():
        if isinstance(value, Mapping):
            _check_length(value, length, trained)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _check_room(model: Model, device: torch.device) -> None:
    recipe, dtype = model.manifest.recipe, model.manifest.dtype
    size, free = sum(recipe.format_of(x, dtype).nbytes(x.shape) for x in model.weights.values()), _free_bytes(device)
    if size > free:
        raise TrtkitError(
            f"The weights take {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB of memory is free. "
            "Use --quant int4 --layers all for smaller weights."
        )


def _sized(
    limits: Limits, findings: CacheFindings, device: torch.device, dtype: torch.dtype, tokens: int | None
) -> tuple[Limits, PoolConfig]:
    """Fewer slots where each one's state is large, and as many blocks as then fit."""
    free = _free_bytes(device)
    budget, token_bytes = int(free * _CACHE_SHARE), max(1, findings.token_bytes * dtype.itemsize // 4)
    slot_bytes = _COPIES * (findings.state_bytes + PADDING_SLACK * token_bytes)
    slots = min(limits.max_batch_size, max(1, budget // 4 // slot_bytes))
    limits = replace(limits, max_batch_size=slots)
    block_bytes = int(_COPIES * PADDING_FACTOR * BLOCK_SIZE * token_bytes)
    if tokens is None:
        blocks = min(limits.usable_blocks, max(1, (budget - slots * slot_bytes) // block_bytes))
    elif (blocks := min(limits.usable_blocks, -(-tokens // BLOCK_SIZE))) * block_bytes > free:
        raise TrtkitError(
            f"A KV cache of {tokens:,} tokens needs {blocks * block_bytes / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB of "
            "memory is available. Lower --kv-cache-tokens."
        )
    rewinds = findings.abilities.rewinds
    idle = min(blocks, _MAX_IDLE_BYTES // (BLOCK_SIZE * token_bytes)) if rewinds else 0
    return limits, PoolConfig(blocks, max_idle_blocks=idle, can_rewind=rewinds, shares_blocks=False)
