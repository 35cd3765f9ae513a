"""How an engine stores a matrix: the same on every machine, and read by the CPU kernels as it lies.

A matrix [out, in] is cut into panels of 32 output channels. A panel runs along the inputs, so that a thread reads one
stream, and holds each channel's inputs in pairs, which is what the 16-bit dot-product instructions take. The result is
[panels, pairs, 32, 2], padded with zeros. A stack keeps its leading axis. Scales and vectors stay as they are.
The panels of 4-bit codes, and of any with group scales, are as `groupwise` describes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.kernels.groupwise import PANEL as PANEL
from trtkit.kernels.groupwise import fits_records, has_equal_groups, layout_of, pack_groupwise, unpack_groupwise
from trtkit.model.formats import SCALE_DTYPE, WeightFormat
from trtkit.model.groupwise_weight import GroupwiseWeight, is_groupwise
from trtkit.model.layers import Mamba2
from trtkit.model.magnitudes import Magnitudes
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo, inventory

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


def is_packable(weight_format: WeightFormat) -> bool:
    return not is_groupwise(weight_format) or fits_records(weight_format)


def stored_as(weight_format: WeightFormat, shape: tuple[int, ...]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type of a packed weight's values."""
    if is_groupwise(weight_format):
        return layout_of(weight_format).packed_shape(shape), np.dtype(np.uint8)
    return packed_shape(shape), weight_format.dtype


def pack_weight(weight: Weight) -> Weight:
    """The engine's form of a weight, or of a run of a matrix's rows that begins a panel."""
    return pack_groupwise(weight) if is_groupwise(weight.format) else replace(weight, values=pack(weight.values))


def unpack_weight(
    packed: Weight, shape: Sequence[int], rows: range | None = None, matrix: int = 0, width: int | None = None
) -> Weight:
    """Consecutive rows of an engine's matrix, or of one of a stack, as a plain `Weight`. A vector comes whole.

    `shape` is the whole weight's, and `width` leaves only the first columns. Little is read but what is returned.
    """
    if len(shape) == 1:
        return packed
    *stack, height, columns = shape
    if stack:
        fields = "values", "scales", "input_factors", "group_index"
        own = {name: array[matrix] for name in fields if (array := getattr(packed, name)) is not None}
        packed = replace(packed, **own)
    start, stop = (0, height) if rows is None else (rows.start, min(rows.stop, height))
    width = min(width or columns, columns)
    if is_groupwise(packed.format):
        return unpack_groupwise(packed, columns, range(start, stop), width)

    panels, first = packed.values[start // PANEL : -(-stop // PANEL), : -(-width // 2)], start % PANEL
    if len(panels) == 1:
        panels, first = panels[:, :, first : first + stop - start], 0
    pairs = np.ascontiguousarray(_joined(panels)[..., 0].swapaxes(1, 2))
    values = pairs.reshape(-1, pairs.shape[-1]).view(panels.dtype)[first : first + stop - start, :width]
    scales = None if packed.scales is None else packed.scales[start:stop]
    factors = None if packed.input_factors is None else packed.input_factors[:width]
    return Weight(values, packed.format, scales, packed.input_scale, input_factors=factors)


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
        shape = magnitudes.inventory[name].shape
        return unpack_weight(weights[name], shape, range(shape[-2:][0])[rows], width=columns.stop)

    magnitudes = Magnitudes(spec, read)
    return magnitudes


def _joined(values: NDArray[Any]) -> NDArray[Any]:
    """Moving a pair as one integer is several times as fast as moving its halves."""
    return values.view(f"u{2 * values.itemsize}")


def check_packed(spec: ModelSpec, weights: Mapping[str, Weight]) -> None:
    """Refuses weights that a kernel, going by the spec, would misread or read past."""
    if min(spec.hidden_size, spec.vocab_size) <= 0 or not all(_is_coherent(spec, x) for x in range(spec.layers)):
        raise TrtkitError("The sizes in the engine's manifest contradict each other. Convert the model again.")
    for name, info in inventory(spec).items():
        if name not in weights or not _fits(weights[name], info):
            raise TrtkitError(f"The engine does not hold {name} as its manifest describes it. Build it again.")


def _is_coherent(spec: ModelSpec, layer: int) -> bool:
    """The sizes that kernels index by and that no weight's shape vouches for."""
    own = spec.layer_specs[layer]
    experts, state = own.experts, own.state
    return (
        (own.block not in ("parallel", "parallel_two_norms") or bool(own.mixer and own.ffn))
        and (not own.attention or _is_coherent_attention(spec, layer))
        and (not state or (min(astuple(state)) > 0 and state.heads % state.key_heads == 0))
        and (not isinstance(own.mixer, Mamba2) or _divides(own.mixer.norm_groups, own.mixer.value_width))
        and (not experts or (0 < experts.top_k <= experts.count and 0 < experts.top_groups <= experts.groups))
        and (not experts or experts.count % experts.groups == 0)
    )


def _is_coherent_attention(spec: ModelSpec, layer: int) -> bool:
    attention = spec.attention(layer)
    rope, source = attention.rope, attention.kv_source
    rotated = rope.dims if rope else 0
    return (
        min(attention.heads, attention.head_size) > 0
        and _divides(attention.kv_heads, attention.heads)
        and rotated % 2 == 0
        and 0 <= rotated <= attention.head_size
        and attention.window >= 0
        and (not rope or 0 <= rope.still_pairs <= rotated // 2)
        and (not rope or not rope.query_scaling_beta or rope.original_length > 0)
        and (not attention.mla or rope is not None)
        and (not attention.mla or rotated == attention.head_size - attention.mla.qk_nope_head_dim)
        and (source is None or source in range(layer))
        and (source is None or spec.caches[source] == replace(attention, kv_source=None).cache)
        and (source is None or spec.attention(source).rope == rope)
    )


def _divides(parts: int, whole: int) -> bool:
    return parts > 0 and whole % parts == 0


def _fits(weight: Weight, info: WeightInfo) -> bool:
    own = weight.format
    if not own.quantized:
        return _is_array(weight.values, *stored_as(own, info.shape))
    if info.role not in ("attention", "ffn", "head") or not is_packable(own):
        return False
    for_columns = (*info.shape[:-2], info.shape[-1])
    return (
        isinstance(weight, GroupwiseWeight) == is_groupwise(own)
        and _is_array(weight.values, *stored_as(own, info.shape))
        and _is_array(weight.scales, info.shape[:-1], SCALE_DTYPE)
        and (not own.has_input_factors or _is_array(weight.input_factors, for_columns, SCALE_DTYPE))
        and (not own.has_group_index or _is_array(weight.group_index, for_columns, np.dtype(np.int32)))
        and (weight.group_index is None or has_equal_groups(weight.group_index, own.group_size))
    )


def _is_array(array: NDArray[Any] | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return array is not None and (array.shape, array.dtype) == (shape, dtype) and array.flags.c_contiguous
