"""Decides where 16-bit integers are precise enough for a model, and where it needs float32.

Integers share a scale among many channels, so a channel that is large in a product's inputs and small in its weights,
or the reverse, costs all the others their precision. Trained models have little of that, and keep integers throughout.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from trtkit.kernels.cpu.formats import (
    FP8_STEP,
    LARGEST_SHORT,
    Arithmetic,
    CacheFormat,
    float_arithmetic,
    needs_float32,
    product_arithmetic,
    weight_steps,
)
from trtkit.kernels.cpu.records import STRETCH
from trtkit.kernels.panels import check_packed, packed_magnitudes
from trtkit.model.formats import FLOAT8
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.kv_plan import plan_kv_cache
from trtkit.model.magnitudes import Magnitudes, in_range, over_budget
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight

# Limits on the variance that rounding adds to a product, relative to that of its result: on average, and in any one.
MEAN_NOISE = 1e-6
MOST_NOISE = 3e-5
LOGIT_NOISE = 8e-4  # the same for the head, but absolute, as the softmax sees it
NEURON_DISCOUNT = 4  # an outlier among an FFN's neurons comes with a few tokens, and one of the residual with all


class Precision:
    """The arithmetic of each product, by the name of its first matrix, and the format of each layer's KV cache."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Weight], kv_format: KvFormat = AUTO_KV) -> None:
        check_packed(spec, weights)
        magnitudes = packed_magnitudes(spec, weights)
        own_dtypes = ("float32",) if needs_float32(spec) and not kv_format.quantized else ("int16", "float32")
        plan = plan_kv_cache(magnitudes, kv_format, own_dtypes, adds_bias=True)
        self.caches = [CacheFormat(spec, held) for held in plan]
        products = _products(magnitudes)
        self.products = {
            name: product_arithmetic(spec, *(weights[part] for part in parts)) for name, parts in products.items()
        }
        for name in self._too_noisy(magnitudes, weights, products):
            self.products[name] = float_arithmetic(weights[name])

    def block_bytes(self, layers: Iterable[int] | None = None) -> int:
        """The memory of one KV block, over some layers or all."""
        return sum(self.caches[layer].block_bytes for layer in (range(len(self.caches)) if layers is None else layers))

    def _too_noisy(
        self, magnitudes: Magnitudes, weights: Mapping[str, Weight], products: Mapping[str, list[str]]
    ) -> list[str]:
        integers = [name for name, arithmetic in self.products.items() if arithmetic.tile.takes_codes]
        fp8_integers = [name for name in integers if weights[name].values.dtype == FLOAT8]
        with np.errstate(all="ignore"):
            noises = {
                name: _noise(magnitudes, products[name][-1], self.products[name])
                for name in (products if fp8_integers else integers)
            }
            for name in fp8_integers:
                if name.endswith(".qkv"):
                    noises[name] += _noise_of_small_fp8_rows(magnitudes, name, weights[name])
        noisy = [] if noises.pop("head", 0) <= LOGIT_NOISE else ["head"]
        names = list(noises)
        noisy += [names[index] for index in over_budget(list(noises.values()), MEAN_NOISE, MOST_NOISE)]
        # FP8 has one scale for a whole matrix, so a row that was scaled down spans few integers. The sample may miss
        # that row, but it shows in what reads it, in integers or not, which is in the same attention or FFN.
        unusual = [f"layers.{layer}.qkv" for layer, cache in enumerate(self.caches) if cache.is_unusual]
        blocks = {_block_of(name) for name in noisy + unusual}
        return noisy + [name for name in fp8_integers if _block_of(name) in blocks]


def _block_of(matrix: str) -> str:
    return matrix.rpartition(".")[0]


def _products(magnitudes: Magnitudes) -> dict[str, list[str]]:
    """The matrices that share their inputs, by the name of the first."""
    spec, tables = magnitudes.spec, ("embedding", "positions")
    names = [name for name, info in magnitudes.inventory.items() if len(info.shape) > 1 and name not in tables]
    return {
        name: [name, name.removesuffix("gate") + "up"] if name.endswith(".gate") else [name]
        for name in names
        if not (spec.gated and name.endswith(".up"))
    }


def _noise(magnitudes: Magnitudes, matrix: str, arithmetic: Arithmetic) -> float:
    """The variance that integers add to a matrix's outputs: relative to their own, but absolute for the head."""
    inputs, sample = magnitudes.input_of(matrix), magnitudes.rows_of(matrix)
    rows = sample.dequantized()
    squares, width = rows * rows, rows.shape[1]
    outputs = squares @ inputs.variance
    if not in_range(inputs.mean_square, outputs):
        return np.inf
    # A weighted mean over the rows that are not all zeros gives the mean square of each column, and of its error.
    units = np.float32(magnitudes.spec.logit_scale**2) if matrix == "head" else 1 / outputs
    shares = np.where(outputs > 0, units / np.float32(np.count_nonzero(outputs)), 0)
    columns, errors = shares @ squares, np.zeros(width, np.float32)
    if arithmetic.tile.takes_codes and (steps := weight_steps(sample, squares)) is not None:
        errors = shares @ np.square(rows - np.rint(rows / steps) * steps)

    # Text can put all of an input's energy into any one channel, which then sets the scale of its stretch.
    outliers = width * inputs.mean_square
    if matrix != "head":
        outliers /= 1 + outliers * columns  # it also adds to the output, unless its column is small
    levels = min(arithmetic.coding.peak, arithmetic.coding.size, LARGEST_SHORT)
    stretch = float(columns.sum()) * min(1, STRETCH / width)
    worst = (outliers * (errors + stretch / (12 * levels**2))).max()
    return float(errors @ inputs.mean_square + worst / (NEURON_DISCOUNT if matrix.endswith(".down") else 1))


def _noise_of_small_fp8_rows(magnitudes: Magnitudes, matrix: str, weight: Weight) -> float:
    """The mean over all rows. No product reads queries and keys, so nothing else would show that they are small."""
    assert weight.scales is not None
    mean_squares = magnitudes.output_of(matrix).variance / magnitudes.input_of(matrix).mean_square.sum()
    steps = np.sqrt(mean_squares) / (weight.scales * FP8_STEP)  # in each row's RMS
    inexact = np.minimum(1, 8 / steps)  # about the share of its values under 8 steps, above which FP8 is exact
    return float(np.where(steps > 0, np.minimum(1, inexact / (12 * steps**2)), 0).mean())
