"""Running the GPU path on the GPU where there is one, and in Triton's interpreter elsewhere."""

import numpy as np
import pytest

triton = pytest.importorskip("triton")

from trtkit.kernels.cuda.weights import upload  # noqa: E402
from trtkit.kernels.panels import pack_weight  # noqa: E402
from trtkit.runtime.step import Chunk, pack  # noqa: E402

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter cannot compute in bfloat16.
FLOAT_FORMATS = ["float32", "float16"] + ([] if INTERPRETED else ["bfloat16"])
# Of the relative error of a whole result. Tensor cores round float32 operands to ten bits.
TOLERANCE = {"float32": 2e-5 if INTERPRETED else 5e-3, "float16": 5e-3, "bfloat16": 4e-2}

needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs an NVIDIA GPU")


def on_device(spec, weights):
    return upload(spec, {name: pack_weight(weight) for name, weight in weights.items()}, DEVICE, lambda _: None)


def relative_error(result, expected, axis=None):
    return np.linalg.norm(result - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def run_steps(run, sequences, steps, num_blocks):
    """Each sequence's logits. A step says how many tokens it takes of each; pages are scattered."""
    tables = np.random.default_rng(0).permutation(num_blocks).reshape(len(sequences), -1).tolist()
    logits = [[] for _ in sequences]
    for counts in steps:
        chunks = [
            Chunk(slot, len(done), tokens[len(done) :][:count], table, wants_logits=True)
            for slot, (tokens, done, table, count) in enumerate(zip(sequences, logits, tables, counts, strict=True))
            if count
        ]
        rows = iter(run(pack(chunks)))
        for chunk in chunks:
            logits[chunk.slot] += [next(rows) for _ in chunk.tokens]
    return [np.array(rows) for rows in logits]
