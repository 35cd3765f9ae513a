"""Safetensors files, read and written a run of rows at a time.

A tensor's rows are counted across all but its last axis, so a stack [count, out, in] has `count * out` of them.
Each element of a vector is a row. Readers and writers hold no open file, and threads may share them.
"""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.formats import BFLOAT16, FLOAT8
from trtkit.model.row_runs import row_runs
from trtkit.storage.files import refuse_lfs_pointer

ALIGNMENT = 64
_MAX_HEADER = 100_000_000  # the format's own limit
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": BFLOAT16,
    "F8_E4M3": FLOAT8,
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# NumPy has no type for elements that share a byte. They are listed as raw bytes, and so are types unknown here.
OPAQUE = np.dtype("V1")
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[1:][-1:]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1] if self.row_shape else self.shape)


def raw_bytes(values: NDArray[Any]) -> memoryview:
    """Of a contiguous array. Python's buffers know neither bfloat16 nor FP8."""
    return values.reshape(-1).view(np.uint8).data


def _tensor_info(dtype: str, shape: tuple[int, ...], stored_bytes: int) -> TensorInfo:
    if dtype in DTYPES:
        return TensorInfo(shape, DTYPES[dtype])
    if dtype not in _PACKED_BITS:
        return TensorInfo((stored_bytes,), OPAQUE)
    bits = _PACKED_BITS[dtype]
    if math.prod(shape) * bits % 8:
        raise ValueError(f"{shape} elements of {bits} bits do not fill whole bytes")
    if shape[-1] * bits % 8:  # rows share bytes too
        return TensorInfo((math.prod(shape) * bits // 8,), OPAQUE)
    return TensorInfo((*shape[:-1], shape[-1] * bits // 8), OPAQUE)


class TensorFile:
    """A file whose header has been checked against its size."""

    def __init__(self, path: Path, contents: mmap.mmap | None = None) -> None:
        """With `contents`, a copy of the file, the header and every `view` come from that."""
        self.path, self._contents = path, contents
        self.tensors: dict[str, TensorInfo] = {}
        self._offsets: dict[str, int] = {}
        refuse_lfs_pointer(path)
        try:
            with path.open("rb") if contents is None else nullcontext(contents) as file:
                self._read_header(file, path.stat().st_size if contents is None else len(contents))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._damaged("has a damaged header") from error

    def view(self, name: str) -> NDArray[Any]:
        """The whole tensor, read-only and without a copy. Pages that are touched stay resident."""
        info = self.tensors[name]
        return np.frombuffer(self._mapping, info.dtype, math.prod(info.shape), self._offsets[name]).reshape(info.shape)

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        """A copy of consecutive rows, or of the whole tensor in its own shape."""
        info = self.tensors[name]
        values = np.empty(info.shape if rows is None else (len(rows), *info.row_shape), info.dtype)
        with self.path.open("rb") as file:
            file.seek(self._offsets[name] + (rows.start if rows else 0) * info.row_bytes)
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise self._damaged("was cut short while it was being read")
        return values

    def read_columns(self, name: str, columns: range, matrix: int = 0) -> NDArray[Any]:
        """A copy of consecutive columns of a matrix, or of one in a stack, as rows."""
        info = self.tensors[name]
        height, width = info.shape[-2:]
        values = np.empty((len(columns), height), info.dtype)
        for rows in row_runs(height, width):  # mapped a run at a time, as touched pages count as memory
            start = self._offsets[name] + (matrix * height + rows.start) * info.row_bytes
            mapped = np.memmap(self.path, info.dtype, "r", start, (len(rows), width))
            values[:, rows.start : rows.stop] = mapped[:, columns.start : columns.stop].T
        return values

    @cached_property
    def _mapping(self) -> memoryview:
        if self._contents is not None:
            return memoryview(self._contents).toreadonly()
        with self.path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _read_header(self, file: BinaryIO | mmap.mmap, size: int) -> None:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER:
            raise ValueError(length)
        if 8 + length > size:
            raise self._damaged("is cut short inside its header")
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
            if not all(isinstance(number, int) and number >= 0 for number in (*shape, start, stop)):
                raise ValueError(name)
            info = _tensor_info(entry["dtype"], shape, stop - start)
            if start != end or stop < start or stop - start != info.nbytes:
                raise ValueError(name)
            self.tensors[name], self._offsets[name], end = info, 8 + length + start, stop
        if (expected := 8 + length + end) != size:
            problem = "is cut short" if size < expected else "is too long"
            raise self._damaged(f"{problem}: it has {size:,} bytes, and its header describes {expected:,}")

    def _damaged(self, problem: str) -> TrtkitError:
        return TrtkitError(f"{self.path} {problem}. Download or make it again.")


class TensorWriter:
    """Creates a file of zeros for the declared tensors, to be filled in any order. There is nothing to close.

    Every tensor whose size is a multiple of 64 bytes starts at such a multiple.
    """

    def __init__(self, path: Path, tensors: Mapping[str, TensorInfo]) -> None:
        self.path, self.tensors = path, tensors
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        # The format allows no gaps, so odd sizes go last, where they misalign nothing.
        for name, info in sorted(tensors.items(), key=lambda item: -math.gcd(item[1].nbytes, ALIGNMENT)):
            starts[name], end = end, end + info.nbytes
            header[name] = {"dtype": _DTYPE_NAMES[info.dtype], "shape": info.shape, "data_offsets": [starts[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        self._offsets = {name: 8 + len(text) + start for name, start in starts.items()}
        with path.open("xb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)

    def write(self, name: str, values: NDArray[Any], first_row: int = 0) -> None:
        """Stores `values`, in row-major order, from the start of `first_row` on."""
        self.write_flat(name, values, first_row * math.prod(self.tensors[name].row_shape))

    def write_flat(self, name: str, values: NDArray[Any], first_element: int) -> None:
        info = self.tensors[name]
        start = first_element * info.dtype.itemsize
        if values.dtype != info.dtype or not 0 <= start <= info.nbytes - values.nbytes:
            raise ValueError(f"{values.dtype}{values.shape} at element {first_element} does not fit {name}, {info}")
        with self.path.open("r+b") as file:
            file.seek(self._offsets[name] + start)
            file.write(raw_bytes(np.ascontiguousarray(values)))

    def write_columns(self, name: str, values: NDArray[Any], first_column: int, matrix: int = 0) -> None:
        """The inverse of `read_columns`."""
        info = self.tensors[name]
        height, width = info.shape[-2:]
        if values.dtype != info.dtype or values.shape[1] != height or first_column + len(values) > width:
            raise ValueError(f"{values.dtype}{values.shape} at column {first_column} does not fit {name}, {info}")
        start = self._offsets[name] + matrix * height * info.row_bytes + first_column * info.dtype.itemsize
        with self.path.open("r+b") as file:
            for index, row in enumerate(np.ascontiguousarray(values.T)):
                file.seek(start + index * info.row_bytes)
                file.write(raw_bytes(row))
