"""The same model in sizes that the PyTorch backend can split. Neither change alters an output.

An FFN gains units whose weights are zero. With more ranks than KV heads, each rank gets a head of its own, because that
backend's way of copying them scrambles biases and leaves out scales.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from trtkit.build.trtllm.formats import held_recipe, size_multiple, uses_of
from trtkit.build.trtllm.padding import padded_width, with_zero_columns, with_zero_rows
from trtkit.build.trtllm.support import has_dense_ffn
from trtkit.convert.model import Model
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory

_DEEPSEEK_MULTIPLE = 128  # its FFNs are split in multiples of this


def padded(model: Model) -> Model:
    spec = model.manifest.family_spec
    wide = padded_spec(spec, model.layout, model.manifest.recipe)
    weights, wide_weights = inventory(spec), inventory(wide)
    qkv_rows = _qkv_rows(spec, wide.kv_heads)

    def block(name: str, rows: range, matrix: int) -> Weight:
        weight = weights[name]
        (_, height, width), (_, wide_height, wide_width) = weight.stack_shape, wide_weights[name].stack_shape
        if (height, width) == (wide_height, wide_width):
            return model.block(name, rows, matrix)
        is_qkv = (weight.bias_of or weight).kind == "qkv"
        wanted = qkv_rows[rows.start : rows.stop] if is_qkv else np.arange(rows.start, rows.stop)
        real = np.minimum(wanted, height - 1)
        read = model.block(name, range(real.min(), real.max() + 1), matrix)
        return with_zero_columns(with_zero_rows(read, real - real.min(), wanted >= height), wide_width)

    return replace(model, manifest=replace(model.manifest, spec=wide), block=block)


def padded_spec(spec: ModelSpec, layout: Layout, recipe: Recipe) -> ModelSpec:
    uses = uses_of(held_recipe(recipe, spec, engines=False), inventory(spec).values())
    experts, multiple = spec.experts, size_multiple(uses, engines=False)
    step = math.lcm(multiple * layout.tp, _DEEPSEEK_MULTIPLE if spec.mla else 1)
    if experts and spec.mla:  # its config has no width for the shared expert, only a count
        width = padded_width(experts.width, step)
        experts = replace(experts, width=width, shared_width=experts.shared_width // experts.width * width)
    elif experts:
        width = padded_width(experts.width, multiple * layout.tp // layout.ep)
        experts = replace(experts, width=width, shared_width=padded_width(experts.shared_width, step))
    ffn_width = padded_width(spec.ffn_width, step) if has_dense_ffn(spec) else spec.ffn_width
    return replace(spec, ffn_width=ffn_width, experts=experts, kv_heads=max(spec.kv_heads, layout.tp))


def _qkv_rows(spec: ModelSpec, kv_heads: int) -> np.typing.NDArray[np.intp]:
    """For each row of QKV with `kv_heads` heads, the row of the model's own that it copies."""
    copies = [1] * spec.heads + [kv_heads // spec.kv_heads] * 2 * spec.kv_heads
    return np.arange(len(copies) * spec.head_size).reshape(-1, spec.head_size).repeat(copies, axis=0).ravel()
