"""How an engine stores a matrix: the same on every machine, and read by the CPU kernels as it lies.

A matrix [out, in] is cut into panels of 32 output channels. A panel runs along the inputs, so that a thread reads one
stream, and holds each channel's inputs in pairs, which is what the 16-bit dot-product instructions take. The result is
[panels, pairs, 32, 2], padded with zeros. A stack keeps its leading axis. Scales and vectors stay as they are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.formats import SCALE_DTYPE
from trtkit.model.layers import LayerSpec
from trtkit.model.magnitudes import Magnitudes
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo, inventory

PANEL = 32

Tensor = TypeVar("Tensor", bound=Any)


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) < 2:
        return tuple(shape)
    *stack, outputs, inputs = shape
    return (*stack, -(-outputs // PANEL), -(-inputs // 2), PANEL, 2)


def pack(values: NDArray[Any]) -> NDArray[Any]:
    if values.ndim < 2:
        return values
    *stack, panels, pairs, _, _ = shape = packed_shape(values.shape)
    padded = np.zeros((*stack, panels * PANEL, pairs * 2), values.dtype)
    padded[..., : values.shape[-2], : values.shape[-1]] = values
    joined = _joined(padded).reshape(*stack, panels, PANEL, pairs)
    return np.ascontiguousarray(joined.swapaxes(-1, -2)).view(values.dtype).reshape(shape)


def pack_weight(weight: Weight) -> Weight:
    return replace(weight, values=pack(weight.values))


def unpack(packed: Tensor, shape: Sequence[int]) -> Tensor:
    """The values of `shape` that `pack` was given, from a NumPy array or a torch tensor."""
    if len(shape) < 2:
        return packed
    *stack, panels, pairs, _, _ = packed.shape
    padded = packed.swapaxes(-2, -3).reshape(*stack, panels * PANEL, pairs * 2)
    values: Tensor = padded[..., : shape[-2], : shape[-1]]
    return values


def packed_magnitudes(spec: ModelSpec, weights: Mapping[str, Weight]) -> Magnitudes:
    """Of an engine's weights, which `check_packed` has passed. Only what is sampled is read."""

    def read(name: str, rows: slice, columns: slice) -> Weight:
        weight, shape = weights[name], magnitudes.inventory[name].shape
        if len(shape) == 1:
            return weight
        first_matrix = (0,) * (len(shape) - 2)
        (start, stop, _), (_, width, _) = rows.indices(shape[-2]), columns.indices(shape[-1])
        panels = weight.values[first_matrix][start // PANEL : -(-stop // PANEL), : -(-width // 2)]
        if len(panels) == 1:
            panels = panels[:, :, start % PANEL : start % PANEL + stop - start]
        pairs = np.ascontiguousarray(_joined(panels)[..., 0].swapaxes(1, 2))
        values = pairs.reshape(-1, pairs.shape[-1]).view(panels.dtype)[: stop - start, :width]
        scales = None if weight.scales is None else weight.scales[first_matrix][start:stop]
        return replace(weight, values=values, scales=scales)

    magnitudes = Magnitudes(spec, read)
    return magnitudes


def _joined(values: NDArray[Any]) -> NDArray[Any]:
    """Moving a pair as one integer is several times as fast as moving its halves."""
    return values.view(f"u{2 * values.itemsize}")


def check_packed(spec: ModelSpec, weights: Mapping[str, Weight]) -> None:
    """Refuses weights that a kernel, going by the spec, would misread or read past."""
    if min(spec.hidden_size, spec.vocab_size) <= 0 or not all(map(_is_coherent, spec.layer_specs)):
        raise TrtkitError("The sizes in the engine's manifest contradict each other. Convert the model again.")
    for name, info in inventory(spec).items():
        if name not in weights or not _fits(weights[name], info):
            raise TrtkitError(f"The engine does not hold {name} as its manifest describes it. Build it again.")


def _is_coherent(layer: LayerSpec) -> bool:
    """The sizes that kernels index by and that no weight's shape vouches for."""
    attention, experts = layer.mixer, layer.ffn.experts
    rotated = attention.rope.dims if attention.rope else 0
    return (
        min(attention.heads, attention.kv_heads, attention.head_size) > 0
        and attention.heads % attention.kv_heads == 0
        and rotated % 2 == 0
        and 0 <= rotated <= attention.head_size
        and attention.window >= 0
        and (not attention.mla or attention.rope is not None)
        and (not attention.mla or rotated == attention.head_size - attention.mla.qk_nope_head_dim)
        and (not experts or (0 < experts.top_k <= experts.count and 0 < experts.top_groups <= experts.groups))
        and (not experts or experts.count % experts.groups == 0)
    )


def _fits(weight: Weight, info: WeightInfo) -> bool:
    if weight.values.shape != packed_shape(info.shape) or not weight.values.flags.c_contiguous:
        return False
    if not weight.format.quantized:
        return True
    scales = weight.scales
    assert scales is not None
    well_scaled = scales.shape == info.shape[:-1] and scales.dtype == SCALE_DTYPE and scales.flags.c_contiguous
    return well_scaled and info.role in ("attention", "ffn", "head")
