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

from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.kernels import cuda
from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.launch import card
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.cuda.weights import upload
from trtkit.model.kv_cache import AUTO_KV, KvFormat
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.progress import progress
from trtkit.runtime.step import Chunk, pack

# Tokens of each of three requests: prompts that reach each form of product, then batches and lone tokens, which are
# replayed from graphs.
_STEPS = [(1000, 40, 1), (0, 1, 200), (0, 40, 0), (1, 1, 1), (1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 0)]
_ROWS_COMPARED = 48
# Rounding to bfloat16 moves logits by about a hundredth of their size, and a wrong kernel by about their size.
_TOLERANCE = 0.1


def check_once(
    spec: ModelSpec, weights: Mapping[str, Weight], device: str = "cuda", kv_format: KvFormat = AUTO_KV
) -> None:
    """Runs the model's first layers on both devices, unless these kernels have passed for such a model here."""
    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(cuda.__file__).parent.glob("*.py"))]
    formats = [weight.values.dtype.name for weight in weights.values()]
    identity = repr((sources, triton.__version__, torch.__version__, card(), spec, formats, kv_format.dtype))
    passed = home() / "checked" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if passed.exists():
        return
    with progress("Compiling the GPU kernels, and checking them against the CPU's"):
        difference = difference_from_cpu(spec, weights, device, kv_format)
    if not difference < _TOLERANCE:
        raise TrtkitError(
            f"This model's logits on the GPU differ from those on the CPU by {difference:.0%} of their size, so the "
            "GPU is not used. If the model is float16, it may overflow: convert it with --dtype bfloat16. "
            f"Otherwise try another release of Triton than {triton.__version__}. --device cpu runs anywhere."
        )
    with suppress(OSError):  # without a cache to write to, the check runs each time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def difference_from_cpu(
    spec: ModelSpec, weights: Mapping[str, Weight], device: str, kv_format: KvFormat = AUTO_KV
) -> float:
    """The relative difference between logits, in the kind of step where it is worst."""
    from trtkit.kernels.cpu import CpuDecoder

    layers = min(spec.layers, 2 + (spec.experts.first_layer if spec.experts else 0))
    spec = replace(spec, layers=layers, windows=spec.windows[:layers])
    kv_format = replace(kv_format, scales=kv_format.scales[:layers])
    limits = Limits(3, min(1024, spec.max_positions), 2048)
    state = DeviceState(spec, upload(spec, weights, device, lambda _: None), limits, limits.usable_blocks, kv_format)
    gpu = CudaDecoder(state, limits)
    errors: dict[int, list[float]] = {}
    with closing(CpuDecoder(spec, weights, limits, limits.usable_blocks, kv_format=kv_format)) as cpu:
        for batch in _batches(spec, limits):
            found, expected = gpu.run(batch).cpu().numpy(), cpu.run(batch)
            rows = np.linalg.norm(found - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-30)
            errors.setdefault(len(batch.tokens), []).extend(rows)
    # Rounding alone can send a token to another expert, so there the best row has to do.
    return float(np.max([np.quantile(rows, 0 if spec.experts else 0.5) for rows in errors.values()]))


def _batches(spec: ModelSpec, limits: Limits) -> Iterator[Batch]:
    rng, lengths = np.random.default_rng(0), [0, 0, 0]
    tables = np.arange(limits.usable_blocks).reshape(-1, 3).T.tolist()
    for counts in _STEPS:
        chunks = []
        for slot, count in enumerate(counts):
            if count := min(count, limits.max_seq_len - lengths[slot]):
                tokens = rng.integers(spec.vocab_size, size=count).tolist()
                chunks.append(Chunk(slot, lengths[slot], tokens, tables[slot], wants_logits=True))
                lengths[slot] += count
        if chunks:
            batch = pack(chunks)
            yield replace(batch, logit_rows=batch.logit_rows[-_ROWS_COMPARED:])
