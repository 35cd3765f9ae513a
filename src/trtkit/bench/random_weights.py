"""Random weights in an engine's layout, to measure speed from a config alone."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.panels import PANEL, pack_weight, packed_shape, stored_as
from trtkit.model.formats import WeightFormat
from trtkit.model.groupwise_weight import is_groupwise
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory

_PERIOD = 1_000_003  # a prime, so that rows differ although the values repeat
_CODE_SPREAD = 30.0
_INPUT_SCALE = 16 / 448


def random_weights(spec: ModelSpec, recipe: Recipe, *, shared: bool = False) -> dict[str, Weight]:
    """In bfloat16 and the recipe's codes, of sizes that keep activations near 1.

    With `shared`, weights of one shape overlap in memory. That suits only a device that takes its own copy of each.
    """
    rng = np.random.default_rng(0)

    @cache
    def period(dtype: np.dtype[Any], spread: float) -> NDArray[Any]:
        return _stored(spread * rng.standard_normal(_PERIOD, np.float32), dtype)

    @cache
    def repeated(dtype: np.dtype[Any], spread: float, size: int) -> NDArray[Any]:
        return np.resize(period(dtype, spread), size + _PERIOD)

    weights = {}
    for name, info in inventory(spec).items():
        held_as = recipe.format_of(info, "bfloat16")
        dtype, shape = held_as.dtype, packed_shape(info.shape)
        spread, scales = info.shape[-1] ** -0.5, None
        if len(shape) == 1:
            weights[name] = Weight.floats(
                _stored(rng.normal(info.role == "norm", 0.1, shape).astype(np.float32), dtype)
            )
        elif info.role == "head" and recipe.keeps_tied_head(spec):
            weights[name] = weights["embedding"]
        elif is_groupwise(held_as):
            weights[name] = _groupwise(held_as, info.shape, rng)
        else:
            if held_as.quantized:
                spread, scales = _CODE_SPREAD, np.full(info.shape[:-1], spread / _CODE_SPREAD, np.float32)
            size, start = math.prod(shape), 64 * int(rng.integers(_PERIOD // 64 - 1))
            values = _aligned(repeated(dtype, spread, size)[start:], size)
            if not shared:
                values, window = _aligned(np.empty(size + 64, dtype), size), values
                values[:] = window
            weights[name] = Weight(
                values.reshape(shape), held_as, scales, _INPUT_SCALE if held_as.quantizes_activations else None
            )
    return weights


def _groupwise(held_as: WeightFormat, shape: tuple[int, ...], rng: np.random.Generator) -> Weight:
    """One random panel, repeated."""
    codes = rng.integers(-4, 5, (PANEL, shape[-1])).astype(np.float32).astype(held_as.dtype)
    group_scales = np.ones((PANEL, held_as.groups(shape[-1])), np.float32)
    scales = None if held_as.granularity == "none" else np.ones(PANEL, np.float32)
    input_scale = _INPUT_SCALE if held_as.quantizes_activations else None
    panel = pack_weight(Weight(codes, held_as, scales, input_scale, group_scales))
    assert panel.scales is not None
    packed, dtype = stored_as(held_as, shape)
    values = _aligned(np.empty(math.prod(packed) + 64, dtype), math.prod(packed)).reshape(packed)
    values[:] = panel.values
    spread = (7 * shape[-1]) ** -0.5  # the codes' variance is about 7
    return replace(panel, values=values, scales=np.full(shape[:-1], panel.scales[0] * spread, np.float32))


def _aligned(room: NDArray[Any], size: int) -> NDArray[Any]:
    return room[-room.ctypes.data % 64 // room.itemsize :][:size]


def _stored(values: NDArray[np.float32], dtype: np.dtype[Any]) -> NDArray[Any]:
    return values.clip(-127, 127).astype(dtype)
