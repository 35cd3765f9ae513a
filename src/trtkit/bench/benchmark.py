"""`trtkit bench`: a model's speed on this machine, beside what its memory allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trtkit.bench import random_weights as made_up
from trtkit.bench.hardware import Hardware
from trtkit.build.backends import NATIVE, TRANSFORMERS, backend_of
from trtkit.cache import cached_engine
from trtkit.convert.fallback import family_of
from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.speed import Speed, measure_speed
from trtkit.model.cache_spec import state_bytes
from trtkit.model.costs import fraction_read, kv_bytes_read, kv_element_bytes
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.limits import Limits
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import DEFAULT_LAYERS, DEFAULT_QUANT, Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.tree_spec import AnySpec, TreeSpec
from trtkit.model.weights import Weight, inventory
from trtkit.progress import progress
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.config import LIMIT_OPTIONS, EngineConfig
from trtkit.runtime.device import choose_device, device_for, kv_format_for, open_engine
from trtkit.runtime.engine import Engine
from trtkit.runtime.executors.cpu import CpuExecutor
from trtkit.runtime.params import SamplingParams
from trtkit.storage.engine_folder import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_NUM_TOKENS,
    DEFAULT_SEQ_LEN,
    EngineFolder,
    check_limits,
)
from trtkit.storage.manifest import read_manifest
from trtkit.storage.placement import stored_layout
from trtkit.storage.source import locate


@dataclass(frozen=True)
class Benchmark(Speed):
    backend: str
    device: str
    recipe: str
    concurrency: int
    input_len: int
    output_len: int
    peak_memory_mb: int  # what opening and running the engine added: resident on a CPU, taken on a GPU
    bandwidth_gb_per_s: float  # measured: reading on a CPU, copying on a GPU
    # The weights and KV that each step must read, at the measured speed. Speculation makes several tokens a step.
    decode_share_of_bandwidth: float | None


def bench(
    model: str | Path,
    *,
    random_weights: bool = False,
    concurrency: int = 1,
    input_len: int = 128,
    output_len: int = 128,
    runs: int = 3,
    **options: Any,
) -> Benchmark:
    """Times `concurrency` greedy requests that arrive together. `random_weights` needs only the model's config.

    `options` are those of `LLM`, but for the limits, which follow from the requests. Prompt lookup is off by default.
    """
    threads = options.get("threads")
    if min(concurrency, input_len, runs, 1 if threads is None else threads) < 1 or output_len < 2:
        raise TrtkitError(
            "Concurrency, input length, runs and threads must be at least 1, and the output length at least 2."
        )
    config = EngineConfig(model, **options)
    config.refuse((*LIMIT_OPTIONS, "kv_cache_tokens", "logits", "loras"), "bench")
    config = replace(config, prompt_lookup=bool(config.prompt_lookup))
    if config.device == "cuda":
        choose_device(config.device)  # refuses a machine without a usable GPU before any long work
    limits = Limits(concurrency, input_len + output_len, max(DEFAULT_NUM_TOKENS, concurrency))
    timed = _with_random_weights(config) if random_weights else _with_real_weights(config, limits)
    spec, stored = timed.spec, timed.stored
    check_limits(spec, limits)

    hardware = Hardware.of(timed.device, config.threads)
    bandwidth = hardware.bandwidth()
    memory_before = hardware.memory_in_use()
    with ExitStack() as opened:
        if stored:
            sized = replace(config, max_batch_size=concurrency, max_seq_len=limits.max_seq_len, quant=None, layers=None)
            engine = opened.enter_context(LLM(stored.folder, **sized.chosen_options())).engine
        else:
            engine = opened.enter_context(closing(_random_engine(timed, limits, config.threads)))
        with progress("Timing"), hardware.memory_samples() as memory:
            params = SamplingParams(max_tokens=output_len, temperature=0, ignore_eos=True)
            speed = measure_speed(engine, spec.vocab_size, concurrency, input_len, params, runs)
    if timed.device == "cpu":  # where it moves with the host's other work
        bandwidth = max(bandwidth, hardware.bandwidth())

    read = timed.bytes_read(engine, concurrency, input_len + output_len // 2)
    utilization = read and round(read * speed.decode_tokens_per_s / concurrency / bandwidth, 3)
    return Benchmark(
        **asdict(speed),
        backend=stored.backend if stored else NATIVE.name,
        device=hardware.name,
        recipe=str(timed.recipe),
        concurrency=concurrency,
        input_len=input_len,
        output_len=output_len,
        peak_memory_mb=max(0, round((max(memory) - memory_before) / 1e6)),
        bandwidth_gb_per_s=round(bandwidth / 1e9, 1),
        decode_share_of_bandwidth=None if config.speculates else utilization,
    )


def step_bytes(spec: ModelSpec, weights: Mapping[str, Weight], requests: int, length: int) -> float:
    """The least that a decode step reads, with a 16-bit KV cache."""
    sizes = {name: weight.values.nbytes for name, weight in weights.items()}
    return _bytes_read(spec, sizes, [kv_element_bytes(AUTO_KV)] * spec.layers, requests, length)


@dataclass(frozen=True)
class _TimedModel:
    spec: AnySpec
    recipe: Recipe  # with the KV format that it runs with
    device: str
    stored: EngineFolder | None = None  # None for random weights

    def bytes_read(self, engine: BaseEngine, requests: int, length: int) -> float | None:
        """By one decode step, on one GPU of several. None where transformers' code decides what a step reads."""
        spec, recipe, stored = self.spec, self.recipe, self.stored
        if isinstance(spec, TreeSpec) or (stored and backend_of(stored) is TRANSFORMERS):
            return None
        backend, dtype = (backend_of(stored), stored.manifest.dtype) if stored else (NATIVE, "bfloat16")
        sizes = {name: backend.held_format(x, recipe, dtype).nbytes(x.shape) for name, x in inventory(spec).items()}
        element_bytes: Sequence[int] = [kv_element_bytes(recipe.kv_cache)] * spec.layers
        if isinstance(engine, Engine) and isinstance(engine.executor, CpuExecutor):
            element_bytes = engine.executor.kv_element_bytes  # it keeps some layers in float32
        tp = stored_layout(stored.manifest.details, stored.folder).tp if stored and backend.runs_on_trtllm else 1
        return _bytes_read(spec, sizes, element_bytes, requests, length) / tp


def _bytes_read(
    spec: ModelSpec, sizes: Mapping[str, int], element_bytes: Sequence[int], requests: int, length: int
) -> float:
    weights = sum(sizes[name] * fraction_read(spec, info, requests) for name, info in inventory(spec).items())
    states = 2 * state_bytes(spec.states)  # read and written
    return weights + requests * (kv_bytes_read(spec.caches_read, element_bytes, length) + states)


def _with_real_weights(config: EngineConfig, limits: Limits) -> _TimedModel:
    # Within the default limits, the engine is the one that other commands use.
    built_for = replace(
        config,
        max_batch_size=limits.max_batch_size if limits.max_batch_size > DEFAULT_BATCH_SIZE else None,
        max_seq_len=limits.max_seq_len if limits.max_seq_len > DEFAULT_SEQ_LEN else None,
    )
    stored = EngineFolder(cached_engine(built_for))
    recipe = replace(stored.manifest.recipe, kv_cache=kv_format_for(stored, config.kv_cache))
    return _TimedModel(stored.spec, recipe, device_for(stored, config.device), stored)


def _with_random_weights(config: EngineConfig) -> _TimedModel:
    if config.backend not in ("auto", NATIVE.option) or config.speculates:
        raise TrtkitError("--random-weights is for the native backend, without speculation. Give real weights.")
    source = locate(config.model, weights=False)
    if (described := family_of(source)) is None:
        raise TrtkitError(f"--random-weights needs a model with a family, and {source.name} has none. Leave it out.")
    spec, usual = described.spec, Recipe(DEFAULT_QUANT, DEFAULT_LAYERS)
    if source.kind != "huggingface":
        usual = read_manifest(source.folder).recipe
    asked = KvFormat(config.kv_cache)
    kv_format = asked if asked.quantized else usual.kv_cache
    recipe = Recipe(config.quant or usual.quant, config.layers or usual.layers, kv_cache=kv_format)
    recipe = recipe.fitted(inventory(spec).values(), Layout())
    return _TimedModel(spec, recipe, choose_device(config.device))


def _random_engine(timed: _TimedModel, limits: Limits, threads: int | None) -> BaseEngine:
    assert isinstance(timed.spec, ModelSpec)
    with progress("Making random weights"):
        weights = made_up.random_weights(timed.spec, timed.recipe, shared=timed.device == "cuda")
    return open_engine(timed.spec, weights, limits, timed.device, kv_format=timed.recipe.kv_cache, threads=threads)
