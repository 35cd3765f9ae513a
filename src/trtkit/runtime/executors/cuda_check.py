"""Checks the GPU's kernels against the CPU's before they are trusted.

They are compiled on the user's machine, for a card and by a Triton that no test may have seen.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton

from trtkit.convert.values import cast, to_torch
from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.kernels import cuda
from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.gemm.input_rounding import round_to_nvfp4
from trtkit.kernels.cuda.launch import card
from trtkit.kernels.cuda.state import DeviceState, plan_pages
from trtkit.kernels.cuda.weights import upload
from trtkit.kernels.input_rounding import nearest_nvfp4
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo, inventory, layer_weights, weight_name
from trtkit.progress import progress
from trtkit.runtime.executors.cuda_sampling import CudaSampler
from trtkit.runtime.executors.router_ties import near_ties
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.sampling import sample
from trtkit.runtime.step import Chunk, SamplingMetadata, pack

# Tokens of each of four requests. Only the first step is too long for a graph. Mixed steps follow, one for each shape
# of tile, then draft tokens, batches and lone tokens.
_STEPS = [
    (900, 150, 40, 1), (0, 1, 400, 1), (0, 200, 1, 1), (1, 100, 1, 0), (1, 40, 1, 1), (20, 1, 0, 1), (1, 5, 1, 1),
    *3 * [(1, 1, 1, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 0, 1)],
]  # fmt: skip
_LENGTH = 1024
_WINDOW = 100  # short enough to slide within these steps
_ROWS_COMPARED = 32  # of a step, besides each request's last
# Rounding to bfloat16 moves logits by about a hundredth of their size, and a wrong kernel by about their size.
_TOLERANCE = 0.1
_SAMPLING = [
    SamplingParams(temperature=0),
    SamplingParams(temperature=0, repetition_penalty=2),
    SamplingParams(temperature=0, presence_penalty=2, frequency_penalty=2),
    SamplingParams(temperature=0.7),
    SamplingParams(temperature=3, top_k=3),
    SamplingParams(top_p=0.6),
    SamplingParams(temperature=2, min_p=0.3),
]


def check_once(
    spec: ModelSpec, weights: Mapping[str, Weight], device: str = "cuda", kv_format: KvFormat = AUTO_KV
) -> None:
    """Stops with an error if the devices disagree, unless these kernels have passed for such a model here."""
    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(cuda.__file__).parent.rglob("*.py"))]
    formats = [weight.format.name for weight in weights.values()]
    kv_kind = (kv_format.dtype, bool(kv_format.scales))
    identity = repr((sources, triton.__version__, torch.__version__, card(), spec, formats, kv_kind))
    passed = home() / "checked" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if passed.exists():
        return
    with progress("Compiling the GPU kernels, and checking them against the CPU's"):
        fault = next(faults(spec, weights, device, kv_format), None)
    if fault:
        raise TrtkitError(
            f"The GPU is not used, because it disagrees with the CPU: {fault}. If the model is float16, it may "
            "overflow: convert it with --dtype bfloat16. "
            f"Otherwise try another release of Triton than {triton.__version__}. --device cpu runs anywhere."
        )
    with suppress(OSError):  # without a cache to write to, the check runs each time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def faults(spec: ModelSpec, weights: Mapping[str, Weight], device: str, kv_format: KvFormat = AUTO_KV) -> Iterator[str]:
    """The first layer of each kind runs as a model by itself, so that no other layer dilutes or excuses its error."""
    kinds: dict[object, int] = {}
    for layer, own in enumerate(spec.layer_specs):
        # One kernel serves every window, as it takes the size at run time.
        attention = spec.attention(layer)
        kind = replace(own, mixer=replace(attention, window=min(attention.window, 1)))
        formats = tuple(weights[info.name].format for info in layer_weights(spec, layer))
        kinds.setdefault((kind, formats), layer)
    for layer in kinds.values():
        alone, its_weights = _one_layer_model(spec, weights, layer)
        its_kv_format = replace(kv_format, scales=kv_format.scales[layer : layer + 1])
        for fault in _step_faults(alone, its_weights, device, its_kv_format):
            yield f"with layer {layer}, {fault}"
    if any(weight.format.activations == "nvfp4" for weight in weights.values()):
        yield from _nvfp4_faults(device, to_torch(weights["final_norm"].values.copy()).dtype)
    yield from _sampler_faults(spec.vocab_size, device)


def _one_layer_model(spec: ModelSpec, weights: Mapping[str, Weight], layer: int) -> tuple[ModelSpec, dict[str, Weight]]:
    """That layer between the model's own embedding, final norm and head."""
    overrides = tuple(replace(override, layers=(0,)) for override in spec.overrides if layer in override.layers)
    alone = replace(spec, layers=1, overrides=overrides).with_windows([min(spec.attention(layer).window, _WINDOW)])
    its_weights = {
        name: _tamed(info, weights[name if info.layer is None else weight_name(info.kind, layer)])
        for name, info in inventory(alone).items()
    }
    return alone, its_weights


def _tamed(info: WeightInfo, weight: Weight) -> Weight:
    """Huge biases or gains, as in Qwen2, make attention scores so large that rounding alone changes the result.

    So do 4-bit activations, whose rounding is checked apart.
    """
    if weight.format.activations == "nvfp4":
        return replace(weight, format=weight.format.weight_only, input_scale=None)
    if info.kind not in ("qkv.bias", "query_norm", "key_norm"):
        return weight
    return Weight.floats(cast(weight.dequantized().clip(-2, 2), weight.values.dtype))


def _step_faults(spec: ModelSpec, weights: Mapping[str, Weight], device: str, kv_format: KvFormat) -> Iterator[str]:
    from trtkit.kernels.cpu import CpuDecoder

    limits = Limits(len(_STEPS[0]), min(_LENGTH, spec.max_positions), 2 * _LENGTH)
    on_device, kv_plan = upload(spec, weights, device, lambda _: None), plan_pages(spec, weights, kv_format)
    state = DeviceState(spec, on_device, limits, limits.usable_blocks, kv_plan)
    gpu = CudaDecoder(state, limits)
    experts, choice_bias = spec.ffn(0).experts, weights.get(weight_name("router.choice_bias", 0))
    # Where values are rounded to 8 bits, the least difference can choose the neighbouring code. Simulated on real
    # layers, that moves the worst row by 6% with an FP8 KV cache, and by 19% with FP8 activations too.
    rounds_inputs = any(weight.format.quantizes_activations for weight in weights.values())
    tolerance = _TOLERANCE * (4 if rounds_inputs else 2 if kv_format.quantized else 1)
    agreed: dict[int, bool] = {}  # by the size of the step: whether any row did
    with closing(CpuDecoder(spec, weights, limits, limits.usable_blocks, kv_format=kv_format)) as cpu:
        for batch in _batches(spec, limits):
            found, expected, size = gpu.run(batch).cpu().numpy(), cpu.run(batch), len(batch.tokens)
            errors = np.linalg.norm(found - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-30)
            agreed[size] = agreed.get(size, False) or bool((errors < tolerance).any())
            if experts:
                bias = choice_bias.dequantized() if choice_bias else None
                ties = near_ties(cpu.router_logits(batch.logit_rows), bias, experts, tolerance / 2)
                errors[ties & np.isfinite(errors)] = 0
            if not errors.max() < tolerance:
                yield f"logits differ by {errors.max():.0%} of their size in a step of {size} tokens"
    yield from (f"no logits agree in steps of {size} tokens" for size, any_row in agreed.items() if not any_row)


def _batches(spec: ModelSpec, limits: Limits) -> Iterator[Batch]:
    rng, lengths = np.random.default_rng(0), [0] * limits.max_batch_size
    tables = np.arange(limits.usable_blocks).reshape(-1, limits.max_batch_size).T.tolist()
    for counts in _STEPS:
        chunks = []
        for slot, count in enumerate(counts):
            # A model of few positions gets shorter prompts, and still every step.
            if count := -(-count * limits.max_seq_len // _LENGTH):
                lengths[slot] = 0 if lengths[slot] + count > limits.max_seq_len else lengths[slot]
                tokens = rng.integers(spec.vocab_size, size=count).tolist()
                chunks.append(Chunk.returning_logits(slot, lengths[slot], tokens, tables[slot]))
                lengths[slot] += count
        batch = pack(chunks)
        spread = batch.logit_rows[:: len(batch.tokens) // _ROWS_COMPARED + 1]
        yield replace(batch, logit_rows=np.union1d(spread, batch.query_starts[1:] - 1))


def _nvfp4_faults(device: str, dtype: torch.dtype) -> Iterator[str]:
    """On groups of every size, from those that vanish to those that are clipped."""
    rng, scale = np.random.default_rng(0), 0.01
    values = torch.tensor(rng.standard_normal((99, 64)) * np.geomspace(1e-5, 100, 99)[:, None]).to(dtype)
    expected = nearest_nvfp4(values.float() / scale) * scale
    found = round_to_nvfp4(values.to(device), scale).cpu().float()
    # A few values lie on the border between two codes, and the devices divide differently.
    if torch.isclose(found, expected, rtol=0.01, atol=1e-7).float().mean() < 0.98:
        yield "it rounds activations to other NVFP4 values"


def _sampler_faults(vocab_size: int, device: str) -> Iterator[str]:
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((2 * len(_SAMPLING), vocab_size), np.float32)
    samplings = [
        SamplingMetadata(params, rng.uniform(0.1, 0.9), np.argsort(-row)[[1, 0, 0]].tolist(), 1)
        for params, row in zip(2 * _SAMPLING, logits, strict=True)
    ]
    sampled = torch.zeros(len(samplings), dtype=torch.int32, device=device)
    CudaSampler(sampled, vocab_size).start(torch.tensor(logits, device=device), samplings, range(len(samplings)))
    for row, sampling, token in zip(logits, samplings, sampled.tolist(), strict=True):
        # Ids rise with the uniform random number, and the devices sum probabilities in different orders.
        least, most = (sample(row, replace(sampling, uniform=sampling.uniform + shift)) for shift in (-0.01, 0.01))
        if not least <= token <= most:
            yield "it samples another token from the same logits"
