"""How an engine stores a matrix with 4-bit codes or group scales: the same on every machine.

A panel of 32 output channels is one stream of records, each for a group of consecutive inputs:

    | 32 group scales | 32 int16 zero points, if the format has any | codes [words, 32] |

A word holds consecutive inputs of one channel: two 8-bit codes, or eight 4-bit ones with the even inputs in its low
half and the odd ones in its high half. INT4 codes are stored plus 8. Rows and columns are padded to whole records.

Float scales of 4-bit codes are float16, relative to a power of two in their row's float32 scale, so that they keep 11
bits however small the row is. Columns that name their groups (GPTQ's activation order) are sorted by group.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT8, SCALE_DTYPE, Element, WeightFormat, to_float32
from trtkit.model.groupwise_weight import GroupwiseWeight
from trtkit.model.weights import Weight

PANEL = 32
WORD_CODES = 8  # of 4 bits. The size of a record's group is a multiple of this, for 8-bit codes too
INT4_OFFSET = 8
_BYTE_SCALES = {"e4m3": FLOAT8, "e8m0": np.dtype(ml_dtypes.float8_e8m0fnu)}
_TOP_EXPONENT = 15  # a row's largest float16 scale lies just under 2 to this power
_LEAST_ROW_EXPONENT = -90  # leaves kernels room to multiply a row's scale by their units


@dataclass(frozen=True)
class GroupwiseLayout:
    """What a kernel must know of a format."""

    element: Element
    group_size: int  # a power of two. A format's group of any other size is several records with equal scales
    scale_dtype: np.dtype[Any]
    has_zero_points: bool

    @property
    def shifts(self) -> tuple[int, ...]:
        """Where each input's code lies in a word."""
        return (0, 16, 4, 20, 8, 24, 12, 28) if self.element in ("int4", "fp4") else (0, 8)

    @cached_property
    def record(self) -> np.dtype[Any]:
        word = "<u4" if len(self.shifts) == WORD_CODES else "<u2"
        zero_points = [("zero_points", "<i2", (PANEL,))] if self.has_zero_points else []
        codes = "codes", word, (self.group_size // len(self.shifts), PANEL)
        return np.dtype([("scales", f"<u{self.scale_dtype.itemsize}", (PANEL,)), *zero_points, codes])

    def offset(self, field: str) -> int:
        """In bytes, from the start of a record."""
        assert self.record.fields
        return self.record.fields[field][1]

    def records(self, columns: int) -> int:
        """In one panel."""
        return -(-columns // self.group_size)

    def packed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *stack, rows, columns = shape
        return (*stack, -(-rows // PANEL), self.records(columns), self.record.itemsize)


def fits_records(weight_format: WeightFormat) -> bool:
    return weight_format.group_size % WORD_CODES == 0 and (
        weight_format.is_integer or not weight_format.has_zero_points
    )


@cache
def layout_of(own: WeightFormat) -> GroupwiseLayout:
    scale_dtype = _BYTE_SCALES.get(
        own.group_scale_type, np.dtype(np.float16 if own.group_scale_bits == 16 else np.float32)
    )
    # The bound leaves each pair of inputs a whole number of a record's bytes, by which kernels step along a panel.
    return GroupwiseLayout(
        own.element,
        math.gcd(own.group_size, 2 * PANEL * min(2, scale_dtype.itemsize)),
        scale_dtype,
        own.has_zero_points,
    )


def input_order(group_index: NDArray[np.int32]) -> NDArray[np.int32]:
    """The column at each stored place. Whatever the index holds, this is a permutation."""
    return np.argsort(group_index, axis=-1, kind="stable").astype(np.int32)


def has_equal_groups(group_index: NDArray[np.int32], group_size: int) -> bool:
    """But for the last, which may be short."""
    return bool((np.sort(group_index) == np.arange(group_index.shape[-1]) // group_size).all())


def pack_groupwise(weight: Weight) -> GroupwiseWeight:
    """A matrix, a run of its rows that begins a panel, or a stack of matrices."""
    own, layout, (*stack, rows, columns) = weight.format, layout_of(weight.format), weight.values.shape
    values = np.empty(layout.packed_shape(weight.values.shape), np.uint8)
    records, count = values.view(layout.record)[..., 0], layout.records(columns)
    groups = np.arange(count) * layout.group_size // (own.group_size or columns)

    codes = weight.values.view(np.uint8)
    if weight.group_index is not None:
        if not has_equal_groups(weight.group_index, own.group_size):
            raise TrtkitError(f"The groups of these {own} weights are not all of {own.group_size} columns.")
        codes = np.take_along_axis(codes, input_order(weight.group_index)[..., None, :], axis=-1)
    records["codes"] = _in_panels(_words(codes, layout)).reshape(records["codes"].shape)

    scales = np.full((*stack, rows), 1 if weight.scales is None else weight.scales, SCALE_DTYPE)
    group_scales = np.ones((*stack, rows, 1), SCALE_DTYPE) if weight.group_scales is None else weight.group_scales
    if layout.scale_dtype == np.float16:
        _, exponents = np.frexp(np.abs(group_scales).max(-1))
        powers = np.ldexp(np.float32(1), np.maximum(exponents - _TOP_EXPONENT, _LEAST_ROW_EXPONENT))
        scales, group_scales = scales * powers, group_scales / powers[..., None]
    records["scales"] = _in_panels(group_scales[..., groups].astype(layout.scale_dtype).view(records["scales"].dtype))

    if weight.zero_points is not None:
        # Kernels bound their integer sums by this range.
        zero_points, half = weight.zero_points, 2 ** (own.bits - 1)
        if not np.array_equal(zero_points, np.rint(zero_points).clip(-half - 1, half)):
            raise TrtkitError(f"The zero points of these {own} weights are not whole numbers in their codes' range.")
        records["zero_points"] = _in_panels(zero_points[..., groups].astype(np.int16))
    factors, index = weight.input_factors, weight.group_index
    return GroupwiseWeight(values, own, scales, weight.input_scale, input_factors=factors, group_index=index)


def _words(codes: NDArray[np.uint8], layout: GroupwiseLayout) -> NDArray[Any]:
    """[..., rows, words], in whole records."""
    *leading, columns = codes.shape
    padded = np.zeros((*leading, layout.records(columns) * layout.group_size), np.uint8)
    padded[..., :columns] = codes
    if len(layout.shifts) == 2:
        return padded.view("<u2")
    padded &= 15
    if layout.element == "int4":
        padded ^= INT4_OFFSET
    words = np.zeros((*leading, padded.shape[-1] // WORD_CODES), np.uint32)
    for place, shift in enumerate(layout.shifts):
        words |= np.left_shift(padded[..., place::WORD_CODES], shift, dtype=np.uint32)
    return words


def _in_panels(by_row: NDArray[Any]) -> NDArray[Any]:
    """[..., rows, items] as [..., panels, items, PANEL]."""
    *stack, rows, items = by_row.shape
    padded = np.zeros((*stack, -(-rows // PANEL) * PANEL, items), by_row.dtype)
    padded[..., :rows, :] = by_row
    return padded.reshape(*stack, -1, PANEL, items).swapaxes(-1, -2)


def unpack_groupwise(matrix: Weight, columns: int, rows: range, width: int) -> Weight:
    """The first `width` columns of some rows of one packed matrix, as a plain `Weight`. Little else is read."""
    assert matrix.scales is not None
    own, layout = matrix.format, layout_of(matrix.format)
    records = matrix.values[rows.start // PANEL : -(-rows.stop // PANEL)].view(layout.record)[..., 0]

    def by_row(in_panels: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `_in_panels`, for the wanted rows."""
        panels, first = in_panels.reshape(len(in_panels), -1, PANEL), rows.start % PANEL
        return np.ascontiguousarray(panels.swapaxes(1, 2)).reshape(-1, panels.shape[1])[first : first + len(rows)]

    places = np.arange(width) if matrix.group_index is None else np.argsort(input_order(matrix.group_index))[:width]
    if width == columns:
        words = by_row(records["codes"])
        codes = np.stack([(words >> shift).astype(np.uint8) for shift in layout.shifts], -1).reshape(len(rows), -1)
        codes = codes[:, :width] if matrix.group_index is None else codes[:, places]
    else:
        (record, within), per_word = np.divmod(places, layout.group_size), len(layout.shifts)
        shifts = np.array(layout.shifts, np.uint8)[within % per_word, None]
        codes = by_row((records["codes"][:, record, within // per_word] >> shifts).astype(np.uint8))
    if own.bits == 4:
        codes = (codes ^ INT4_OFFSET if own.is_integer else codes) & 15

    # The first record of each of the format's groups. With an index, any column may be of any group.
    groups = np.arange(own.groups(columns if own.has_group_index else width)) * own.group_size // layout.group_size
    scales, group_scales = matrix.scales[rows.start : rows.stop], None
    if own.group_size:
        group_scales = to_float32(by_row(records["scales"][:, groups]).view(layout.scale_dtype))
        if own.granularity == "none":
            group_scales = group_scales * scales[:, None]
    else:
        scales = scales * to_float32(by_row(records["scales"][:, :1]).view(layout.scale_dtype))[:, 0]
    return Weight(
        codes.view(own.dtype),
        own,
        None if own.granularity == "none" else scales,
        matrix.input_scale,
        group_scales,
        by_row(records["zero_points"][:, groups]).astype(np.float32) if own.has_zero_points else None,
        None if matrix.input_factors is None else matrix.input_factors[:width],
        None if matrix.group_index is None else matrix.group_index[:width],
    )
