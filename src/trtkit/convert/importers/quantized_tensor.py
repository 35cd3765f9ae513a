"""One quantized matrix, or a stack of them, whichever tensors a tool has spread it over."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.source_tensors import SourceTensor
from trtkit.convert.values import concatenate
from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT8, INT4, WeightFormat, to_float32
from trtkit.model.weights import Weight

# From the index of a matrix in its stack and a run of its output rows, to an array that has as many rows.
RowReader = Callable[[int, range], NDArray[Any]]
# From the index of a matrix, to one value for each of its inputs.
ColumnReader = Callable[[int], NDArray[Any]]
_FLOAT8_NAN = 0x7F


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Its readers give what a `Weight` has under the same names."""

    name: str  # that of the float tensor which it stands for
    shape: tuple[int, ...]  # [..., out, in], even where the float tensor is [..., in, out]
    format: WeightFormat
    stored: tuple[SourceTensor, ...]  # another tool's tensors that it is read from, the codes first
    codes: RowReader
    scales: RowReader | None = None
    input_scale: float | None = None
    group_scales: RowReader | None = None
    zero_points: RowReader | None = None
    input_factors: ColumnReader | None = None
    group_index: ColumnReader | None = None

    def weight(self, rows: range, matrix: int = 0) -> Weight:
        codes = np.ascontiguousarray(self.codes(matrix, rows))
        if codes.dtype == FLOAT8 and (codes.view(np.uint8) & _FLOAT8_NAN).max() == _FLOAT8_NAN:
            name = self.stored[0].name if self.stored else self.name
            raise TrtkitError(f"{name} holds NaN values. The file is damaged: download the model again.")
        scales, group_scales, zero_points = (
            np.ascontiguousarray(read(matrix, rows)) if read else None
            for read in (self.scales, self.group_scales, self.zero_points)
        )
        factors, index = (read(matrix) if read else None for read in (self.input_factors, self.group_index))
        return Weight(codes, self.format, scales, self.input_scale, group_scales, zero_points, factors, index)

    def stack_rows(self, rows: range) -> Weight:
        """Rows of one matrix, counted through the whole stack as those of a `SourceTensor` are."""
        matrix, first = divmod(rows.start, self.shape[-2])
        return self.weight(range(first, first + len(rows)), matrix)

    def read(self, rows: range | None = None) -> NDArray[np.float32]:
        """Dequantized rows, counted likewise, which may span matrices."""
        height = self.shape[-2]
        rows = range(math.prod(self.shape[:-1])) if rows is None else rows
        runs = [
            self.stack_rows(range(max(rows.start, first), min(rows.stop, first + height))).dequantized()
            for first in range(rows.start - rows.start % height, rows.stop, height)
        ]
        return concatenate(runs)

    def regrouped(self, group_size: int) -> QuantizedTensor:
        """The same values, in groups whose size divides that of its own."""
        if group_size == self.format.group_size:
            return self
        own, groups = self.format, -(-self.shape[-1] // group_size)

        def repeated(read: RowReader | None) -> RowReader | None:
            times = own.group_size // group_size
            return read and (lambda matrix, rows: np.repeat(read(matrix, rows), times, axis=1)[:, :groups])

        return replace(
            self,
            format=replace(own, group_size=group_size),
            group_scales=repeated(self.group_scales),
            zero_points=repeated(self.zero_points),
        )

    def simplified(self, *, has_negative_scales: bool) -> QuantizedTensor:
        """Gives a matrix whose only group is the whole row a form that kernels have: a row scale, or usual groups."""
        own, columns, of_groups = self.format, self.shape[-1], self.group_scales
        if of_groups is None or own.group_size < columns or not own.is_integer:
            return self
        if own.bits == 4 or own.has_zero_points or has_negative_scales:
            whole_rows = replace(self, format=replace(own, group_size=columns))
            return whole_rows.regrouped(math.gcd(columns, INT4.group_size))
        return replace(
            self,
            format=replace(own, granularity="channel", group_size=0),
            scales=lambda matrix, rows: of_groups(matrix, rows)[:, 0],
            group_scales=None,
        )


AnyTensor = SourceTensor | QuantizedTensor


def is_zero_bias(tensors: Mapping[str, AnyTensor], name: str) -> bool:
    """AutoGPTQ gave every quantized matrix a bias, of zeros where the model has none."""
    matrix = tensors.get(name.removesuffix(".bias") + ".weight") if name.endswith(".bias") else None
    return isinstance(matrix, QuantizedTensor) and not to_float32(tensors[name].read()).any()
