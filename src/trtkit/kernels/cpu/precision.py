"""Decides where 16-bit integers are precise enough for a model, where 8 bits are, and where it needs float32.

Integers share a scale among many channels, so a channel that is large in a GEMM's inputs and small in its weights,
or the reverse, costs all the others their precision. Trained models have little of that, and keep integers throughout.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.kernels.cpu.attention.formats import PageFormat
from trtkit.kernels.cpu.gemm.formats import (
    FP8_STEP,
    MAX_INT16,
    GemmMode,
    byte_mode,
    fastest_mode,
    float32_mode,
    weight_steps,
)
from trtkit.kernels.cpu.gemm.input_transform import transform_for
from trtkit.kernels.cpu.gemm.layout import K_TILE
from trtkit.kernels.cpu.support import unsupported_on_cpu
from trtkit.kernels.groupwise import input_order
from trtkit.kernels.panels import check_packed, packed_magnitudes
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.kv_plan import plan_kv_cache
from trtkit.model.magnitudes import Channels, Magnitudes, in_range, over_budget
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo

# Limits on the variance that rounding adds to a GEMM, relative to that of its result: on average, and in any one.
MEAN_NOISE = 1e-6
MOST_NOISE = 3e-5
LOGIT_NOISE = 8e-4  # the same for the head, but absolute, as the softmax sees it
NEURON_DISCOUNT = 4  # an outlier among an FFN's neurons comes with a few tokens, and one of the residual with all

# Beside 4-bit weights, inputs may be bytes. Their noise is counted in units of what channels of one size would get.
BYTE_GROUP = 32  # inputs under one scale, at most
MEAN_BYTE_NOISE = 5
MOST_BYTE_NOISE = 16
FEWEST_BYTE_WEIGHTS = 2**18  # a smaller matrix takes too little time to be worth any precision


class Precision:
    """The mode of each GEMM, by the name of its first matrix, and the format of each layer's KV cache."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Weight], kv_format: KvFormat = AUTO_KV) -> None:
        if feature := unsupported_on_cpu(spec, (weight.format for weight in weights.values())):
            raise TrtkitError(f"The CPU kernels cannot compute a model with {feature}.")
        check_packed(spec, weights)
        magnitudes = packed_magnitudes(spec, weights)
        # Rounding tips near ties in routers, which can cost as much as INT8 does. Other experts do without it.
        routed = (
            weights[name].format.element
            for name, info in magnitudes.inventory.items()
            if info.routed and info.is_multiplied
        )
        is_exact = not set(routed) <= {"int8", "int4", "fp4"}
        plan = plan_kv_cache(magnitudes, kv_format, ("float32",) if is_exact else ("int16", "float32"), adds_bias=True)
        self.caches = [PageFormat(cache, held) for cache, held in zip(spec.caches, plan, strict=True)]
        matrices = _matrices_by_gemm(magnitudes.inventory)
        for name, *others in matrices.values():
            _check_shared_input(name, [weights[part] for part in (name, *others)], magnitudes.inventory[name].shape[-1])
        # A router is small, and its near ties choose between experts.
        in_floats = {name for name in matrices if is_exact or magnitudes.inventory[name].role == "router"}
        self.gemms = {
            name: float32_mode(weights[name]) if name in in_floats else fastest_mode([weights[part] for part in parts])
            for name, parts in matrices.items()
        }
        for name in self._too_noisy(magnitudes, weights, matrices):
            self.gemms[name] = float32_mode(weights[name])
        self.gemms |= self._in_bytes(magnitudes, weights, matrices)

    def block_bytes(self, layers: Iterable[int] | None = None) -> int:
        """The memory of one KV block, over some layers or all."""
        return sum(self.caches[layer].block_bytes for layer in (range(len(self.caches)) if layers is None else layers))

    def _in_bytes(
        self, magnitudes: Magnitudes, weights: Mapping[str, Weight], matrices: Mapping[str, list[str]]
    ) -> dict[str, GemmMode]:
        """The GEMMs that can round their inputs to 8 bits, and add under 2% to the KL of their 4-bit weights."""
        modes, noises = {}, []
        for name, parts in matrices.items():
            info, mode = magnitudes.inventory[name], byte_mode(weights[name].format, BYTE_GROUP)
            is_large = math.prod(info.shape[-2:]) >= FEWEST_BYTE_WEIGHTS
            if not (mode and is_large and self.gemms[name].microkernel.takes_codes) or info.role == "head":
                continue
            # Half of what bytes cost comes from the matrices that feed attention, and tuning leaves no room for that.
            sample = magnitudes.rows_of(parts[-1])
            if not (info.role == "attention" and not info.row_parallel and _is_tuned(sample)):
                modes[name] = mode
                with np.errstate(all="ignore"):
                    noises.append(_byte_noise(*_before_rounding(magnitudes.input_of(parts[-1]), sample)))
        too_noisy = over_budget(noises, MEAN_BYTE_NOISE, MOST_BYTE_NOISE)
        return {name: mode for index, (name, mode) in enumerate(modes.items()) if index not in too_noisy}

    def _too_noisy(
        self, magnitudes: Magnitudes, weights: Mapping[str, Weight], matrices: Mapping[str, list[str]]
    ) -> list[str]:
        infos = magnitudes.inventory
        in_int16 = [name for name, mode in self.gemms.items() if mode.microkernel.takes_codes]
        per_tensor = [name for name in in_int16 if weights[name].format.element == "fp8"]
        with np.errstate(all="ignore"):
            noises = {
                name: _noise(magnitudes, matrices[name][-1], self.gemms[name])
                for name in (matrices if per_tensor else in_int16)
            }
            for name in per_tensor:
                if infos[name].kind == "qkv":
                    noises[name] += _noise_of_small_fp8_rows(magnitudes, name, weights[name])
        noisy = [] if noises.pop("head", 0) <= LOGIT_NOISE else ["head"]
        names = list(noises)
        noisy += [names[index] for index in over_budget(list(noises.values()), MEAN_NOISE, MOST_NOISE)]
        # FP8 has one scale for a whole matrix, so a row that was scaled down spans few integers. The sample may miss
        # that row, but it shows in what reads it, in integers or not, which is in the same attention or FFN.
        suspects = {(infos[name].layer, infos[name].role) for name in noisy}
        suspects |= {(layer, "attention") for layer, cache in enumerate(self.caches) if cache.is_unusual}
        return noisy + [name for name in per_tensor if (infos[name].layer, infos[name].role) in suspects]


def _matrices_by_gemm(inventory: Mapping[str, WeightInfo]) -> dict[str, list[str]]:
    """By the name of the first. Only an FFN's gate and up share a GEMM."""
    fused: dict[str, list[str]] = {}
    for name, info in inventory.items():
        if info.is_multiplied:
            fused.setdefault(info.input_group if info.role == "ffn" else name, []).append(name)
    return {names[0]: names for names in fused.values()}


def _check_shared_input(name: str, weights: Sequence[Weight], width: int) -> None:
    """One GEMM packs its input once, for its gate and its up projection."""
    if len(weights) > 1:
        gate, up = (transform_for(weight, width) or () for weight in weights)
        if len(gate) != len(up) or not all(map(np.array_equal, gate, up)):
            raise TrtkitError(f"The CPU kernels need {name} to scale, order and round its input as its up matrix does.")


def _before_rounding(inputs: Channels, sample: Weight) -> tuple[Channels, Weight]:
    """Moves any input factors from a matrix to its inputs, as they apply before those are rounded."""
    if (factors := sample.input_factors) is None:
        return inputs, sample
    scaled = Channels(inputs.variance * factors**2, inputs.bias * factors)
    return scaled, replace(sample, input_factors=np.ones_like(factors))


def _is_tuned(sample: Weight) -> bool:
    """Rounding to the nearest code gives no negative scale. Unlike a recipe, this survives an export and an import."""
    return sample.group_scales is not None and bool((sample.group_scales < 0).any())


def _byte_noise(inputs: Channels, sample: Weight) -> float:
    """The largest input of each group sets the error of all, which their weights pass on."""
    squares = np.square(sample.dequantized())
    outputs = squares @ inputs.variance
    columns = np.where(outputs > 0, 1 / outputs, 0) @ squares / np.count_nonzero(outputs)
    order = slice(None) if sample.group_index is None else input_order(sample.group_index)
    starts = np.arange(0, len(columns), BYTE_GROUP)
    return float(np.maximum.reduceat(inputs.mean_square[order], starts) @ np.add.reduceat(columns[order], starts))


def _noise(magnitudes: Magnitudes, matrix: str, mode: GemmMode) -> float:
    """The variance that integers add to a matrix's outputs: relative to their own, but absolute for the head."""
    inputs, sample = _before_rounding(magnitudes.input_of(matrix), magnitudes.rows_of(matrix))
    rows = sample.dequantized()
    squares, width = rows * rows, rows.shape[1]
    outputs = squares @ inputs.variance
    if not in_range(inputs.mean_square, outputs):
        return np.inf
    # A weighted mean over the rows that are not all zeros gives the mean square of each column, and of its error.
    units = np.float32(magnitudes.spec.logit_scale**2) if matrix == "head" else 1 / outputs
    row_weights = np.where(outputs > 0, units / np.float32(np.count_nonzero(outputs)), 0)
    columns, errors = row_weights @ squares, np.zeros(width, np.float32)
    if mode.microkernel.takes_codes and (steps := weight_steps(sample, squares)) is not None:
        errors = row_weights @ np.square(rows - np.rint(rows / steps) * steps)

    # Text can put all of an input's energy into any one channel, which then sets the scale of its K tile.
    outliers = width * inputs.mean_square
    if matrix != "head":
        outliers /= 1 + outliers * columns  # it also adds to the output, unless its column is small
    levels = min(mode.input_quant.max_code, mode.input_quant.max_norm, MAX_INT16)
    tile_columns = float(columns.sum()) * min(1, K_TILE / width)
    worst = (outliers * (errors + tile_columns / (12 * levels**2))).max()
    return float(
        errors @ inputs.mean_square
        + worst / (NEURON_DISCOUNT if magnitudes.inventory[matrix].kind.endswith(".down") else 1)
    )


def _noise_of_small_fp8_rows(magnitudes: Magnitudes, matrix: str, weight: Weight) -> float:
    """The mean over all rows. No GEMM reads queries and keys, so nothing else would show that they are small."""
    assert weight.scales is not None
    mean_squares = magnitudes.output_of(matrix).variance / magnitudes.input_of(matrix).mean_square.sum()
    steps = np.sqrt(mean_squares) / (weight.scales * FP8_STEP)  # in each row's RMS
    inexact = np.minimum(1, 8 / steps)  # about the fraction of its values under 8 steps, above which FP8 is exact
    return float(np.where(steps > 0, np.minimum(1, inexact / (12 * steps**2)), 0).mean())
