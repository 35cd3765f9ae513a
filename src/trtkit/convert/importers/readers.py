"""Reads runs of output rows from tensors that are packed, transposed, or shared by blocks of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtkit.convert.importers.quantized_tensor import RowReader
from trtkit.convert.source_tensors import SourceTensor
from trtkit.model.formats import FLOAT4, INTEGER4, to_float32, unpack_nibbles

EXPONENT_DTYPES = (np.dtype(np.uint8), np.dtype(ml_dtypes.float8_e8m0fnu))
Convert = Callable[[NDArray[Any]], NDArray[Any]]


def stored_rows(tensor: SourceTensor, stack: Sequence[int] = (), *, transposed: bool = False) -> RowReader:
    """The rows of each matrix as the file has them, with any further axes flattened; or else its columns."""
    file, name, shape = tensor.file, tensor.name, tensor.info.shape
    each = tensor.info.rows // math.prod(stack)  # the file counts rows across all but the last axis

    def read_rows(matrix: int, rows: range) -> NDArray[Any]:
        step, first = each // shape[len(stack)], matrix * each
        return file.read(name, range(first + rows.start * step, first + rows.stop * step)).reshape(len(rows), -1)

    def read_columns(matrix: int, rows: range) -> NDArray[Any]:
        if len(shape) == 2:
            return file.read_columns(name, rows)
        whole = file.read(name, range(matrix * each, (matrix + 1) * each))
        return np.ascontiguousarray(whole[:, rows.start : rows.stop].T)

    return read_columns if transposed else read_rows


def converted(read: RowReader, convert: Convert) -> RowReader:
    return lambda matrix, rows: convert(read(matrix, rows))


def expanded(read: RowReader, times: int, expand: Convert) -> RowReader:
    """For a tensor in which a row stands for `times` of the matrix's. `expand` turns the former into the latter."""

    def read_expanded(matrix: int, rows: range) -> NDArray[Any]:
        held = expand(read(matrix, range(rows.start // times, -(-rows.stop // times))))
        return held[rows.start % times :][: len(rows)]

    return read_expanded


def group_scales(
    tensor: SourceTensor, stack: Sequence[int] = (), group_rows: int = 1, *, transposed: bool = False
) -> RowReader:
    read = converted(stored_rows(tensor, stack, transposed=transposed), scale_values)
    return read if group_rows == 1 else expanded(read, group_rows, lambda held: np.repeat(held, group_rows, axis=0))


def row_scales(scales: NDArray[np.float32], shape: tuple[int, ...]) -> RowReader:
    """From one scale for all of a stack, one for each of its matrices, or one for each row."""
    matrices, height = math.prod(shape[:-2]), shape[-2]
    of_rows = np.broadcast_to(scales.reshape(min(matrices, scales.size), -1), (matrices, height))
    return lambda matrix, rows: np.array(of_rows[matrix, rows.start : rows.stop])


def scale_values(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Bytes are the exponents of powers of two, as in the MX formats, and 255 is NaN."""
    return to_float32(stored.view(EXPONENT_DTYPES[1]) if stored.dtype in EXPONENT_DTYPES else stored)


def fp4_columns(packed: NDArray[Any]) -> NDArray[Any]:
    return unpack_nibbles(packed, FLOAT4, axis=1)


def unpack_words(words: NDArray[Any], bits: int) -> NDArray[Any]:
    """Signed codes along each row, from 32-bit words that hold them lowest first, with half their range added."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return unpack_nibbles(packed ^ 0x88, INTEGER4, axis=1) if bits == 4 else (packed ^ 0x80).view(np.int8)
