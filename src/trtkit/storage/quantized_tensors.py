"""The tensors that hold one quantized matrix, in a TensorRT-LLM checkpoint or in ModelOpt's Hugging Face layout.

The two differ in little but names. In both, a byte of INT4 holds two rows, and a byte of FP4 two columns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT8, SCALE_DTYPE, WeightFormat, pack_nibbles, to_float32, unpack_nibbles
from trtkit.model.weights import Weight
from trtkit.storage.tensorfile import TensorFile, TensorInfo, TensorWriter

_UINT8 = np.dtype(np.uint8)
_GROUP_SCALE_DTYPES = {"float": SCALE_DTYPE, "e4m3": FLOAT8, "e8m0": _UINT8}
_E8M0_BIAS = 127


@dataclass(frozen=True)
class Naming:
    scale: str  # the finest scale. A row or tensor scale above group scales has this name and "_2"
    input_scale: str
    input_factors: str
    scalar_shape: tuple[int, ...]
    int4_dtype: np.dtype[Any]
    stores_blocks: bool  # rows with the same group scales store them once


# Ranks may split a block's rows, so there each row has its own copy.
TRTLLM_NAMING = Naming(
    "weights_scaling_factor", "activation_scaling_factor", "prequant_scaling_factor", (1,), np.dtype(np.int8), False
)
HF_NAMING = Naming("weight_scale", "input_scale", "pre_quant_scale", (), _UINT8, True)


@dataclass(frozen=True)
class QuantizedTensors:
    """Rows are counted through a whole stack, and a run of them stays within one matrix. Threads may share one."""

    name: str  # of the codes. The others take the place of its ".weight"
    format: WeightFormat
    shape: tuple[int, ...]  # [out, in] or [count, out, in], in elements
    naming: Naming
    float_dtype: np.dtype[Any]  # the model's, which input factors have
    unit_input_factors: bool = False  # for a loader that wants input factors even where the format has none
    groups: int = 0  # in a row, if not the usual number: a shard with a group index keeps those of the whole matrix
    _written: dict[tuple[str, int], bytes] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        rows, columns = self.shape[-2:]
        paired, what = {"int4": (rows, "rows"), "fp4": (columns, "columns")}.get(self.format.element, (0, ""))
        if paired % 2:
            raise TrtkitError(f"{self.name} cannot be {self.format}, which packs {what} in pairs: it has {paired}.")

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        own, (*stack, rows, columns) = self.format, self.shape
        codes = {
            "int4": TensorInfo((*stack, rows // 2, columns), self.naming.int4_dtype),
            "fp4": TensorInfo((*stack, rows, columns // 2), _UINT8),
        }
        tensors = {self.name: codes.get(own.element, TensorInfo(self.shape, own.dtype))}
        of_groups = (*stack, -(-rows // self._block_rows), self.groups or own.groups(columns))
        if own.group_size:
            tensors[self._group_scales] = TensorInfo(of_groups, _GROUP_SCALE_DTYPES[own.group_scale_type])
        if own.granularity != "none":
            each = (rows,) if own.granularity == "channel" else self.naming.scalar_shape
            tensors[self._scales] = TensorInfo((*stack, *each), SCALE_DTYPE)
        if own.has_zero_points:
            tensors[self._zero_points] = TensorInfo(of_groups, np.dtype(np.int8 if own.bits == 4 else np.int16))
        if own.has_input_factors or self.unit_input_factors:
            tensors[self._input_factors] = TensorInfo((*stack, columns), self.float_dtype)
        if own.has_group_index:
            tensors[self._group_index] = TensorInfo((*stack, columns), np.dtype(np.int32))
        if own.quantizes_activations:
            tensors[self._input_scale] = TensorInfo(self.naming.scalar_shape, SCALE_DTYPE)
        return tensors

    def write(self, writer: TensorWriter, first_row: int, weight: Weight) -> None:
        """A run of INT4 must start at an even row, and have an even number of them."""
        own, (matrix, row) = self.format, divmod(first_row, self.shape[-2])
        if weight.format != own or (own.element == "int4" and first_row % 2):
            raise ValueError(f"{weight.format} values at row {first_row} do not fit {self.name}, which is {own}")
        if own.element == "int4":
            writer.write(self.name, pack_nibbles(weight.values, 0).view(self.naming.int4_dtype), first_row // 2)
        else:
            writer.write(self.name, pack_nibbles(weight.values, 1) if own.bits == 4 else weight.values, first_row)
        # Of the rows that begin a block.
        leading, first_block = slice(-row % self._block_rows, None, self._block_rows), -(-row // self._block_rows)
        first_block += matrix * -(-self.shape[-2] // self._block_rows)
        if weight.group_scales is not None:
            if self._block_rows > 1:
                changes = row + 1 + np.flatnonzero(np.diff(weight.group_scales, axis=0).any(1))
                if (changes % self._block_rows).any():
                    raise ValueError(f"the scales of {self.name} change within a block of {self._block_rows} rows")
            writer.write(self._group_scales, self._encoded(weight.group_scales[leading]), first_block)
        if weight.zero_points is not None:
            dtype = writer.tensors[self._zero_points].dtype
            writer.write(self._zero_points, self._exactly(weight.zero_points[leading], dtype), first_block)
        if weight.scales is not None and own.granularity == "channel":
            writer.write_flat(self._scales, weight.scales, first_row)
        elif weight.scales is not None:
            for scale in np.unique(weight.scales):
                self._write_shared(writer, self._scales, np.array([scale], SCALE_DTYPE), matrix)
        if own.has_input_factors or self.unit_input_factors:
            factors = np.ones(self.shape[-1]) if weight.input_factors is None else weight.input_factors
            self._write_shared(writer, self._input_factors, factors.astype(self.float_dtype), matrix)
        if weight.group_index is not None:
            self._write_shared(writer, self._group_index, weight.group_index.astype(np.int32), matrix)
        if weight.input_scale is not None:
            self._write_shared(writer, self._input_scale, np.array([weight.input_scale], SCALE_DTYPE), 0)

    def read(self, file_of: Callable[[str], TensorFile], rows: range) -> Weight:
        """Any run of rows, each with its own copy of its scales. `file_of` finds the file that holds a tensor."""
        own, (matrix, row) = self.format, divmod(rows.start, self.shape[-2])

        def stored(name: str, run: range) -> NDArray[Any]:
            return file_of(name).read(name, run)

        def of_matrix(name: str, size: int) -> NDArray[Any]:
            return np.array(file_of(name).view(name).reshape(-1, size)[matrix])

        def of_groups(name: str) -> NDArray[Any]:
            blocks = np.arange(row, row + len(rows)) // self._block_rows
            first = matrix * -(-self.shape[-2] // self._block_rows) + int(blocks[0])
            held = stored(name, range(first, first + int(blocks[-1] - blocks[0]) + 1))
            return held if self._block_rows == 1 else held[blocks - blocks[0]]

        if own.element == "int4":
            pairs = stored(self.name, range(rows.start // 2, (rows.stop + 1) // 2))
            values = unpack_nibbles(pairs, own.dtype, 0)[rows.start % 2 :][: len(rows)]
        else:
            values = stored(self.name, rows)
            values = unpack_nibbles(values, own.dtype, 1) if own.bits == 4 else values
        scales = group_index = None
        if own.granularity == "channel":
            scales = np.array(file_of(self._scales).view(self._scales).reshape(-1)[rows.start : rows.stop])
        elif own.granularity == "tensor":
            scales = np.repeat(of_matrix(self._scales, 1), len(rows))
        group_scales = self._decoded(of_groups(self._group_scales)) if own.group_size else None
        if group_scales is not None and own.has_group_index:
            group_index = of_matrix(self._group_index, self.shape[-1])
            if not 0 <= group_index.min() <= group_index.max() < group_scales.shape[1]:
                raise _unusable(file_of(self._group_index), self._group_index)
        return Weight(
            values,
            own,
            scales,
            self.read_input_scale(file_of) if own.quantizes_activations else None,
            group_scales,
            to_float32(of_groups(self._zero_points)) if own.has_zero_points else None,
            to_float32(of_matrix(self._input_factors, self.shape[-1])) if own.has_input_factors else None,
            group_index,
        )

    def fill_scales(self, writer: TensorWriter) -> None:
        """With ones, for rows that are only padding and will not be written."""
        if self.format.granularity != "none":
            writer.write(self._scales, np.ones(writer.tensors[self._scales].shape, SCALE_DTYPE))

    def read_input_scale(self, file_of: Callable[[str], TensorFile]) -> float:
        file = file_of(self._input_scale)
        if not 0 < (scale := float(file.view(self._input_scale).item())) < np.inf:
            raise _unusable(file, self._input_scale)
        return scale

    def _write_shared(self, writer: TensorWriter, name: str, values: NDArray[Any], matrix: int) -> None:
        """For what every run of a matrix brings again. The last to come must not overwrite the others unnoticed."""
        if self._written.setdefault((name, matrix), values.tobytes()) != values.tobytes():
            raise TrtkitError(f"The matrices that make up {self.name} must share one {name}, and theirs differ.")
        writer.write_flat(name, values, matrix * values.size)

    def _encoded(self, group_scales: NDArray[Any]) -> NDArray[Any]:
        if self.format.group_scale_type == "e8m0":
            return self._exactly(np.log2(group_scales, dtype=np.float64) + _E8M0_BIAS, _UINT8)
        return self._exactly(group_scales, _GROUP_SCALE_DTYPES[self.format.group_scale_type])

    def _decoded(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        if self.format.group_scale_type == "e8m0":
            return np.asarray(np.ldexp(np.float32(1), stored.astype(np.int32) - _E8M0_BIAS), np.float32)
        return to_float32(stored)

    def _exactly(self, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        narrowed = values.astype(dtype, copy=False)
        if not np.array_equal(to_float32(narrowed), values):
            raise ValueError(f"the scales or zero points of {self.name} are not all {dtype} values")
        return narrowed

    def _beside(self, suffix: str) -> str:
        return f"{self.name.removesuffix('.weight')}.{suffix}"

    @property
    def _block_rows(self) -> int:
        return self.format.group_rows if self.naming.stores_blocks else 1

    @property
    def _group_scales(self) -> str:
        return self._beside(self.naming.scale)

    @property
    def _scales(self) -> str:
        return self._beside(self.naming.scale + ("_2" if self.format.group_size else ""))

    @property
    def _input_scale(self) -> str:
        return self._beside(self.naming.input_scale)

    @property
    def _input_factors(self) -> str:
        return self._beside(self.naming.input_factors)

    # Neither layout has a name for these two, as TensorRT-LLM reads neither in this form.
    @property
    def _zero_points(self) -> str:
        return self._beside("weight_zero_point")

    @property
    def _group_index(self) -> str:
        return self._beside("weight_g_idx")


def _unusable(file: TensorFile, name: str) -> TrtkitError:
    return TrtkitError(f"{file.path} does not hold a usable {name}. Quantize the model again.")
