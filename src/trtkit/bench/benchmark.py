"""`trtkit bench`: a model's speed on this machine, beside what its memory allows."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from trtkit.bench import random_weights as made_up
from trtkit.bench.hardware import Hardware
from trtkit.cache import engine_for
from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.speed import Speed, measure_speed
from trtkit.model.costs import KV_BYTES, cached_tokens_seen, kv_bytes_per_layer, share_read, stored_bytes
from trtkit.model.families import describe
from trtkit.model.kv_format import KvFormat
from trtkit.model.limits import Limits
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory
from trtkit.progress import progress
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.device import backend_for, choose_device, device_for, kv_format_for, open_engine
from trtkit.runtime.params import SamplingParams
from trtkit.storage.engine_folder import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_NUM_TOKENS,
    DEFAULT_SEQ_LEN,
    GRAPH_BACKENDS,
    EngineFolder,
    check_limits,
)
from trtkit.storage.files import read_json
from trtkit.storage.manifest import read_manifest
from trtkit.storage.placement import stored_layout
from trtkit.storage.source import CONFIG, locate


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
    quant: str | None = None,
    layers: str | None = None,
    kv_cache: str = "auto",
    backend: str = "auto",
    device: str = "auto",
    random_weights: bool = False,
    concurrency: int = 1,
    input_len: int = 128,
    output_len: int = 128,
    runs: int = 3,
    threads: int | None = None,
    prompt_lookup: bool = False,
    draft: str | Path | None = None,
) -> Benchmark:
    """Times `concurrency` greedy requests that arrive together. `random_weights` needs only the model's config."""
    if min(concurrency, input_len, runs, 1 if threads is None else threads) < 1 or output_len < 2:
        raise TrtkitError(
            "Concurrency, input length, runs and threads must be at least 1, and the output length at least 2."
        )
    backend, kv_format = backend_for(backend, device), KvFormat(kv_cache)
    length, speculates = input_len + output_len, prompt_lookup or draft is not None
    stored = None
    if random_weights:
        spec, recipe = _described(model, quant, layers)
        if backend in ("trtllm", "tensorrt") or speculates:
            raise TrtkitError("--random-weights is for the native backend, without speculation. Give real weights.")
        backend, runs_on = "native", choose_device(device)
        kv_format = kv_format if kv_format.quantized else recipe.kv_cache
    else:
        # Within the default limits, the engine is the one that other commands use.
        folder = engine_for(
            model,
            quant=quant,
            layers=layers,
            kv_cache=kv_cache,
            backend=backend,
            max_batch_size=concurrency if concurrency > DEFAULT_BATCH_SIZE else None,
            max_seq_len=length if length > DEFAULT_SEQ_LEN else None,
        )
        stored = EngineFolder(folder)
        spec, recipe, backend = stored.spec, stored.manifest.recipe, stored.backend
        runs_on, kv_format = device_for(stored, device), kv_format_for(stored, kv_cache)
    recipe = replace(recipe, kv_cache=kv_format)
    limits = Limits(concurrency, length, max(DEFAULT_NUM_TOKENS, concurrency))
    check_limits(spec, limits)

    hardware = Hardware.of(runs_on, threads)
    bandwidth = hardware.bandwidth()
    memory_before = hardware.memory_in_use()
    with ExitStack() as opened:
        if stored:
            llm = LLM(
                stored.folder,
                kv_cache=kv_cache,
                device=device,
                max_batch_size=concurrency,
                max_seq_len=length,
                threads=threads,
                prompt_lookup=prompt_lookup,
                draft=draft,
            )
            engine = opened.enter_context(llm).engine
        else:
            engine = opened.enter_context(closing(_random_engine(spec, recipe, limits, runs_on, threads)))
        with progress("Timing"), hardware.memory_samples() as memory:
            params = SamplingParams(max_tokens=output_len, temperature=0, ignore_eos=True)
            speed = measure_speed(engine, spec.vocab_size, concurrency, input_len, params, runs)
    if runs_on == "cpu":  # where it moves with the host's other work
        bandwidth = max(bandwidth, hardware.bandwidth())

    read = _bytes_read(spec, _stored_sizes(spec, recipe, stored), concurrency, input_len + output_len // 2, kv_format)
    if stored and backend.startswith("trtllm"):
        read /= stored_layout(stored.manifest.details, stored.folder).tp
    share = read * speed.decode_tokens_per_s / concurrency / bandwidth
    return Benchmark(
        **asdict(speed),
        backend=backend,
        device=hardware.name,
        recipe=str(recipe),
        concurrency=concurrency,
        input_len=input_len,
        output_len=output_len,
        peak_memory_mb=max(0, round((max(memory) - memory_before) / 1e6)),
        bandwidth_gb_per_s=round(bandwidth / 1e9, 1),
        decode_share_of_bandwidth=None if speculates else round(share, 3),
    )


def step_bytes(spec: ModelSpec, weights: Mapping[str, Weight], requests: int, length: int) -> float:
    """The least that a decode step reads."""
    sizes = {name: weight.values.nbytes for name, weight in weights.items()}
    return _bytes_read(spec, sizes, requests, length, KvFormat())


def _bytes_read(spec: ModelSpec, sizes: Mapping[str, int], requests: int, length: int, kv_format: KvFormat) -> float:
    read = sum(sizes[name] * share_read(spec, info, requests) for name, info in inventory(spec).items())
    kv_bytes = kv_bytes_per_layer(spec) // (KV_BYTES if kv_format.quantized else 1)
    return read + requests * cached_tokens_seen(spec, length) * kv_bytes


def _stored_sizes(spec: ModelSpec, recipe: Recipe, stored: EngineFolder | None) -> dict[str, int]:
    """TensorRT-LLM widens weight-only FP8 and the head, and a graph holds its floats in 16 bits."""
    on_trtllm = stored is not None and stored.backend.startswith("trtllm")
    dtype = stored.manifest.dtype if stored and stored.backend not in GRAPH_BACKENDS else "float16"
    return {
        name: stored_bytes(info, dtype, Recipe() if on_trtllm and (recipe.quant == "fp8" or name == "head") else recipe)
        for name, info in inventory(spec).items()
    }


def _random_engine(spec: ModelSpec, recipe: Recipe, limits: Limits, device: str, threads: int | None) -> BaseEngine:
    with progress("Making random weights"):
        weights = made_up.random_weights(spec, recipe, shared=device == "cuda")
    return open_engine(spec, weights, limits, device, kv_format=recipe.kv_cache, threads=threads)


def _described(model: str | Path, quant: str | None, layers: str | None) -> tuple[ModelSpec, Recipe]:
    source = locate(model, weights=False)
    if source.kind == "huggingface":
        spec, usual = describe(read_json(source.folder / CONFIG), source.name).spec, Recipe("int8", "ffn")
    else:
        manifest = read_manifest(source.folder)
        spec, usual = manifest.spec, manifest.recipe
    return spec, Recipe(quant or usual.quant, layers or usual.layers, kv_cache=usual.kv_cache)
