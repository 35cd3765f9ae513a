"""Running the GPU path on the GPU where there is one, and in Triton's interpreter elsewhere."""

from dataclasses import replace

import numpy as np
import pytest

triton = pytest.importorskip("triton")

from support.plain_ops import PlainOps  # noqa: E402
from trtkit.kernels.cuda.weights import upload  # noqa: E402
from trtkit.kernels.panels import pack_weight  # noqa: E402
from trtkit.model.decoder import forward  # noqa: E402
from trtkit.model.kv_plan import LayerCache  # noqa: E402
from trtkit.runtime.executors.router_ties import near_ties  # noqa: E402
from trtkit.runtime.step import Chunk, pack  # noqa: E402

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter cannot compute in bfloat16.
FLOAT_FORMATS = ["float32", "float16"] + ([] if INTERPRETED else ["bfloat16"])
# Of the relative error of a whole result. Tensor cores round float32 operands to ten bits.
TOLERANCE = {"float32": 2e-5 if INTERPRETED else 5e-3, "float16": 5e-3, "bfloat16": 4e-2}

needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs an NVIDIA GPU")


def _hurry_interpreter():
    """Over half of its time goes to an overflow check that only debug mode reports, and to patching `tl` again."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    call = interpreter.InterpretedFunction.__call__

    def call_from_kernel(function, *args, **kwargs):
        is_ours = function.fn.__module__.startswith("trtkit")  # so the kernel that calls it has patched the same `tl`
        return function.rewrite()(*args, **kwargs) if is_ours else call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_from_kernel


if INTERPRETED:
    _hurry_interpreter()


def on_device(spec, weights):
    return upload(spec, {name: pack_weight(weight) for name, weight in weights.items()}, DEVICE, lambda _: None)


def as_asked(spec, kv_format):
    """A plan that gives every layer the format, whatever it costs."""
    return [LayerCache(kv_format.dtype, kv_format.scale_of(layer)) for layer in range(spec.layers)]


def relative_error(result, expected, axis=None):
    return np.linalg.norm(result - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def tied_rows(spec, weights, tokens, margin):
    """Whether each position comes near a tie in any router, in float64."""
    tied = np.zeros(len(tokens), bool)

    class Watching(PlainOps):
        def experts(self, rows, router_logits, layer):
            bias = self.weights.get(f"layers.{layer}.router.choice_bias")
            tied[near_ties(router_logits, bias, spec.ffn(layer).experts, margin)] = True
            return super().experts(rows, router_logits, layer)

    if any(layer.ffn.experts for layer in spec.layer_specs):
        forward(spec, Watching(spec, weights, tokens, len(tokens)))
    return tied


def run_steps(run, sequences, steps, num_blocks):
    """Each sequence's logits. A step says how many tokens it takes of each; pages are scattered."""
    tables = np.random.default_rng(0).permutation(num_blocks).reshape(len(sequences), -1).tolist()
    logits = [[] for _ in sequences]
    for counts in steps:
        chunks = [
            Chunk.returning_logits(slot, len(done), tokens[len(done) :][:count], table)
            for slot, (tokens, done, table, count) in enumerate(zip(sequences, logits, tables, counts, strict=True))
            if count
        ]
        rows = iter(run(pack(chunks)))
        for chunk in chunks:
            logits[chunk.slot] += [next(rows) for _ in chunk.tokens]
    return [np.array(rows) for rows in logits]
