"""`trtkit bench`: a model's speed on this machine, beside what its memory allows."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from trtkit.cache import engine_for
from trtkit.errors import TrtkitError
from trtkit.inspection.costs import cached_tokens_seen, kv_bytes_per_layer, share_read, stored_bytes
from trtkit.measure import random_weights as made_up
from trtkit.measure.bandwidth import cpu_read_bandwidth, gpu_copy_bandwidth
from trtkit.measure.speed import Speed, measure_speed
from trtkit.model.engine import EngineFolder, check_limits
from trtkit.model.families import describe
from trtkit.model.files import read_json
from trtkit.model.layout import Layout
from trtkit.model.limits import Limits
from trtkit.model.manifest import read_manifest
from trtkit.model.recipe import Recipe
from trtkit.model.source import CONFIG, locate
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory
from trtkit.progress import progress
from trtkit.runtime.device import backend_for, choose_device, device_for, open_engine, open_stored
from trtkit.runtime.params import SamplingParams

_STEP_TOKENS = 8192


@dataclass(frozen=True)
class Benchmark(Speed):
    backend: str
    device: str
    recipe: str
    concurrency: int
    input_len: int
    output_len: int
    bandwidth_gb_per_s: float  # measured: reading on a CPU, copying on a GPU
    decode_share_of_bandwidth: float  # the weights and KV that each step must read, at the measured speed


def bench(
    model: str | Path,
    *,
    quant: str | None = None,
    layers: str | None = None,
    backend: str = "auto",
    device: str = "auto",
    random_weights: bool = False,
    concurrency: int = 1,
    input_len: int = 128,
    output_len: int = 128,
    runs: int = 3,
    threads: int | None = None,
) -> Benchmark:
    """Times `concurrency` greedy requests that arrive together. `random_weights` needs only the model's config."""
    if min(concurrency, input_len, runs) < 1 or output_len < 2:
        raise TrtkitError("Concurrency, input length and runs must be at least 1, and the output length at least 2.")
    backend = backend_for(backend, device)
    limits = Limits(concurrency, input_len + output_len, max(_STEP_TOKENS, concurrency))
    stored = None
    if random_weights:
        spec, recipe = _described(model, quant, layers)
        if backend == "trtllm" or recipe.scales_inputs:
            raise TrtkitError("--random-weights is for the native backend and weight-only formats. Give real weights.")
        backend, device = "native", choose_device(device)
    else:
        stored = EngineFolder(engine_for(model, quant=quant, layers=layers, backend=backend))
        spec, recipe, backend, device = stored.spec, stored.manifest.recipe, stored.backend, device_for(stored, device)
    check_limits(spec, limits)

    name, bandwidth = _hardware(device, threads)
    if stored and backend != "native":
        tp = Layout.stored_in(stored.manifest.details, stored.folder).tp
        sizes = _sizes_on_trtllm(spec, stored.manifest.dtype, recipe)
        engine = open_stored(stored, {"max_batch_size": concurrency, "max_seq_len": limits.max_seq_len}, device)
    else:
        with progress("Making random weights") if stored is None else nullcontext():
            weights = stored.weights if stored else made_up.random_weights(spec, recipe, shared=device == "cuda")
        tp, sizes, engine = 1, _sizes(weights), open_engine(spec, weights, limits, device, threads=threads)
    with closing(engine), progress("Timing"):
        params = SamplingParams(max_tokens=output_len, temperature=0)
        speed = measure_speed(engine, spec.vocab_size, concurrency, input_len, params, runs)
    read = _bytes_read(spec, sizes, concurrency, input_len + output_len // 2) / tp
    return Benchmark(
        **asdict(speed),
        backend=backend,
        device=name,
        recipe=str(recipe),
        concurrency=concurrency,
        input_len=input_len,
        output_len=output_len,
        bandwidth_gb_per_s=round(bandwidth / 1e9, 1),
        decode_share_of_bandwidth=round(read * speed.decode_tokens_per_s / concurrency / bandwidth, 3),
    )


def step_bytes(spec: ModelSpec, weights: Mapping[str, Weight], requests: int, length: int) -> float:
    """The least that a decode step reads."""
    return _bytes_read(spec, _sizes(weights), requests, length)


def _bytes_read(spec: ModelSpec, sizes: Mapping[str, int], requests: int, length: int) -> float:
    read = sum(sizes[name] * share_read(spec, info, requests) for name, info in inventory(spec).items())
    return read + requests * cached_tokens_seen(spec, length) * kv_bytes_per_layer(spec)


def _sizes(weights: Mapping[str, Weight]) -> dict[str, int]:
    return {name: weight.values.nbytes for name, weight in weights.items()}


def _sizes_on_trtllm(spec: ModelSpec, dtype: str, recipe: Recipe) -> dict[str, int]:
    """There, weight-only FP8 and the head are widened."""
    return {
        name: stored_bytes(weight, dtype, Recipe() if recipe.quant == "fp8" or name == "head" else recipe)
        for name, weight in inventory(spec).items()
    }


def _described(model: str | Path, quant: str | None, layers: str | None) -> tuple[ModelSpec, Recipe]:
    source = locate(model, weights=False)
    if source.kind == "huggingface":
        spec, usual = describe(read_json(source.folder / CONFIG), source.name).spec, Recipe("int8", "ffn")
    else:
        manifest = read_manifest(source.folder)
        spec, usual = manifest.spec, manifest.recipe
    return spec, Recipe(quant or usual.quant, layers or usual.layers)


def _hardware(device: str, threads: int | None) -> tuple[str, float]:
    if device == "cuda":
        import torch

        return torch.cuda.get_device_name(), gpu_copy_bandwidth()

    from trtkit.kernels.cpu import default_threads

    threads = threads or default_threads()
    return f"{platform.machine()} CPU, {threads} threads", cpu_read_bandwidth(threads)
