"""How a weight's values are held. A new format is an entry here, and a kernel in each backend that claims it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
FLOAT8: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fn)
# These two take a byte for each element, and use its low four bits.
INTEGER4: np.dtype[Any] = np.dtype(ml_dtypes.int4)
FLOAT4: np.dtype[Any] = np.dtype(ml_dtypes.float4_e2m1fn)
SCALE_DTYPE = np.dtype(np.float32)
INT4_GROUP_SIZES = (128, 64)  # those that TensorRT-LLM has kernels for, the usual one first

Element = Literal["float32", "bfloat16", "float16", "int8", "fp8", "int4", "fp4"]
Granularity = Literal["none", "channel", "tensor"]
Activations = Literal["float", "fp8", "nvfp4"]
GroupScaleType = Literal["float", "e4m3", "e8m0"]

_DTYPES: dict[Element, np.dtype[Any]] = {
    "float32": np.dtype(np.float32), "bfloat16": BFLOAT16, "float16": np.dtype(np.float16),
    "int8": np.dtype(np.int8), "fp8": FLOAT8, "int4": INTEGER4, "fp4": FLOAT4,
}  # fmt: skip


@dataclass(frozen=True)
class WeightFormat:
    """A value is (code - zero point) x group scale x row or tensor scale x input factor, of those that it has.

    Formats of one structure are equal, whichever tool wrote them. The fields are plain JSON, as manifests store them.
    """

    element: Element
    granularity: Granularity = "none"  # of the float32 scale: an output channel's, or a whole matrix's
    # "fp8": a GEMM first divides its input by a calibrated scale, rounds that to e4m3, and multiplies it back.
    # "nvfp4": it rounds its input to NVFP4, with that as the tensor's scale, and group scales found on the fly.
    activations: Activations = "float"
    group_size: int = 0  # consecutive columns that share a group scale, if any do. A row's last group may be short
    group_scale_type: GroupScaleType = "float"  # "e8m0" is a power of two
    group_rows: int = 1  # rows that have the same group scales, as in block FP8
    has_zero_points: bool = False  # a whole number for each group, in the range of the codes or just beyond it
    has_input_factors: bool = False  # AWQ's pre_quant_scale: a factor for each column
    has_group_index: bool = False  # GPTQ's g_idx: each column names its group

    def __post_init__(self) -> None:
        choices = {
            Element: self.element, Granularity: self.granularity,
            Activations: self.activations, GroupScaleType: self.group_scale_type,
        }  # fmt: skip
        known = all(choice in get_args(kind) for kind, choice in choices.items())
        needs_groups = self.has_zero_points or self.has_group_index or self.group_rows > 1
        if (
            not known
            or self.group_size < (needs_groups or self.group_scale_type != "float")
            or self.group_rows < 1
            or self.quantized != (self.bits <= 8)
            or (self.bits > 8 and (self.quantizes_activations or self.has_input_factors))
        ):
            raise ValueError(f"{self!r} is not a format")

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """As --quant or --dtype spells it. Any other format is named for how it differs from the usual one."""
        usual = _USUAL.get((self.element, self.group_scale_type))
        name, group_size, granularity = usual or (self.element, 0, "none")
        groups = f"block{self.group_rows}x{self.group_size}" if self.group_rows > 1 else f"g{self.group_size}"
        activation_bits = {"float": 16, "fp8": 8, "nvfp4": 4}[self.activations]
        differences = {
            groups: self.group_size not in (0, group_size) or self.group_rows > 1,
            self.group_scale_type: usual is None and self.group_scale_type != "float",
            self.granularity: self.granularity not in ("none", granularity),
            "asym": self.has_zero_points,
            "awq": self.has_input_factors,
            "actorder": self.has_group_index,
            f"w{self.bits}a{activation_bits}": self.quantizes_activations,
        }
        return "-".join([name, *(word for word, differs in differences.items() if differs)])

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the elements in memory."""
        return _DTYPES[self.element]

    @property
    def bits(self) -> int:
        """Of an element in a file or an engine."""
        return 4 if self.element in ("int4", "fp4") else 8 * self.dtype.itemsize

    @property
    def is_integer(self) -> bool:
        return self.element in ("int8", "int4")

    @property
    def is_block_fp8(self) -> bool:
        """Weight-only, with blocks of any size."""
        return self.group_rows > 1 and self == replace(
            FP8_BLOCK, group_size=self.group_size, group_rows=self.group_rows
        )

    @property
    def quantized(self) -> bool:
        return self.granularity != "none" or self.group_size > 0

    @property
    def quantizes_activations(self) -> bool:
        return self.activations != "float"

    @property
    def weight_only(self) -> WeightFormat:
        """The format with the same weights, and inputs that stay floats."""
        return replace(self, activations="float")

    @property
    def wider(self) -> WeightFormat:
        """The 8-bit format to mix with this one. On GPUs with FP4 inputs, TensorRT-LLM's engines have no INT8."""
        return self if self.bits >= 8 else FP8_W8A8 if self.quantizes_activations else INT8

    @property
    def group_scale_bits(self) -> int:
        """In an engine. Beside 4-bit codes, 16 bits lose nothing that shows, though ModelOpt's files spend 32."""
        return 8 if self.group_scale_type != "float" else 16 if self.bits == 4 else 32

    def groups(self, columns: int) -> int:
        """In one row."""
        return -(-columns // self.group_size) if self.group_size else 0

    def fits(self, rows: int, columns: int) -> bool:
        """Whether such a matrix has only whole groups, and whole bytes: INT4 packs two rows, and FP4 two columns."""
        paired = {"int4": rows, "fp4": columns}.get(self.element, 0)
        return paired % 2 == 0 and (not self.group_size or self.group_rows > 1 or columns % self.group_size == 0)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """In an engine, where every quantized row has its own copy of its scales."""
        if not self.quantized:
            return math.prod(shape) * self.dtype.itemsize
        columns = shape[-1]
        group_bits = self.group_scale_bits + self.bits * self.has_zero_points
        row_bits = columns * self.bits + self.groups(columns) * group_bits + 32 * (self.granularity != "none")
        column_bytes = 4 * (self.has_input_factors + self.has_group_index)
        return math.prod(shape[:-2]) * (-(-shape[-2] * row_bits // 8) + columns * column_bytes)

    def error_bound(self, rows: NDArray[np.float32], scales: NDArray[np.float32] | None) -> NDArray[np.float64]:
        """For each of a source's rows, the largest L2 error that rounding to the nearest value can leave.

        Steps come from the source where they can, as the stored scales may be what is damaged.
        """
        root = math.sqrt(rows.shape[1])
        if self.is_integer:
            return _norms(self._amax_at(rows)) / (2 * ml_dtypes.iinfo(self.dtype).max)
        if self.element == "fp4":
            # A group's amax becomes a code of at least 3, or of 6 but for the rounding of its scale to e4m3.
            relative, top_code = (1 / 4, 3.0) if self.group_scale_type == "e8m0" else (1 / 5, 6 * 16 / 17)
            errors = np.maximum(np.abs(rows) * relative, self._amax_at(rows) / (4 * top_code))
            # The smallest group scales are subnormal, and so up to 2**-10 from what was wanted.
            coarsest = 0 if scales is None else np.minimum(scales, np.abs(rows).max()) * 6 * 2**-10
            return np.asarray(_norms(errors) + root * coarsest)
        if not self.quantized:
            # Floats may have passed through either 16-bit type: bfloat16 has fewer digits, and float16 less range.
            return np.asarray(_norms(rows) * 2**-8 + root * 2**-24)
        limits, amax = ml_dtypes.finfo(self.dtype), np.abs(rows).max()
        least_steps = (amax if scales is None else np.minimum(scales, amax)) * float(limits.smallest_subnormal)
        return np.asarray((_norms(rows) * float(limits.eps) + root * least_steps) / 2)

    def _amax_at(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """For each value, the largest magnitude among those that may share its scale."""
        magnitudes, columns = np.abs(rows), rows.shape[1]
        if not self.group_size or self.has_group_index or self.has_input_factors:
            return np.broadcast_to(magnitudes.max(1, keepdims=True), rows.shape)
        amax = np.maximum.reduceat(magnitudes, np.arange(0, columns, self.group_size), axis=1)
        return np.repeat(amax, self.group_size, axis=1)[:, :columns]


# By element and type of group scale: the name, and the group size and granularity that go without saying.
_USUAL: dict[tuple[Element, GroupScaleType], tuple[str, int, Granularity]] = {
    ("int8", "float"): ("int8", 0, "channel"),
    ("fp8", "float"): ("fp8", 0, "tensor"),
    ("int4", "float"): ("int4", 128, "none"),
    ("fp4", "e4m3"): ("nvfp4", 16, "tensor"),
    ("fp4", "e8m0"): ("mxfp4", 32, "none"),
}

BF16 = WeightFormat("bfloat16")
FP16 = WeightFormat("float16")
FP32 = WeightFormat("float32")
INT8 = WeightFormat("int8", "channel")
FP8 = WeightFormat("fp8", "tensor")
FP8_W8A8 = replace(FP8, activations="fp8")
INT4 = WeightFormat("int4", group_size=128)
INT4_G64 = replace(INT4, group_size=64)
NVFP4 = WeightFormat("fp4", "tensor", group_size=16, group_scale_type="e4m3")
NVFP4_W4A4 = replace(NVFP4, activations="nvfp4")
# Only other tools write these.
MXFP4 = WeightFormat("fp4", group_size=32, group_scale_type="e8m0")
FP8_CHANNEL = WeightFormat("fp8", "channel")
FP8_BLOCK = WeightFormat("fp8", group_size=128, group_rows=128)

FORMATS = {known.name: known for known in (BF16, FP16, FP32, INT8, FP8, FP8_W8A8, INT4, NVFP4, NVFP4_W4A4)}
FLOAT_FORMATS = {name: known for name, known in FORMATS.items() if not known.quantized}


def quantized_formats() -> dict[str, WeightFormat]:
    """What --quant takes, beside "none"."""
    return {name: known for name, known in FORMATS.items() if known.quantized}


def is_weight_float(dtype: np.dtype[Any]) -> bool:
    """Whether such values can be a weight as they are, without scales."""
    return any(known.dtype == dtype for known in FLOAT_FORMATS.values())


def float_format(dtype: np.dtype[Any]) -> WeightFormat:
    """Floats mean what their type says. Codes do not, so their format must come from a recipe."""
    for known in FLOAT_FORMATS.values():
        if known.dtype == dtype:
            return known
    raise ValueError(f"{dtype} values are not floats that a weight can hold")


@cache
def code_table(dtype: np.dtype[Any]) -> NDArray[np.float32]:
    """The value of each byte of FP8, or of each nibble of a 4-bit type."""
    return np.arange(256 if dtype == FLOAT8 else 16, dtype=np.uint8).view(dtype).astype(np.float32)


def float8_table() -> NDArray[np.float32]:
    return code_table(FLOAT8)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == FLOAT8:  # a table is several times as fast as the cast
        return np.take(code_table(FLOAT8), values.view(np.uint8))
    if values.dtype in (INTEGER4, FLOAT4):
        return np.take(code_table(values.dtype), values.view(np.uint8) & 15)
    return values.astype(np.float32, copy=False)


def pack_nibbles(codes: NDArray[Any], axis: int) -> NDArray[np.uint8]:
    """Two neighbours along `axis` in each byte, the first in its low half. Integers are in two's complement."""
    nibbles = np.moveaxis(codes.view(np.uint8), axis, 0)
    if len(nibbles) % 2:
        raise ValueError(f"{len(nibbles)} codes do not fill whole bytes")
    return np.ascontiguousarray(np.moveaxis(nibbles[0::2] & 15 | nibbles[1::2] << 4, 0, axis))


def unpack_nibbles(packed: NDArray[Any], dtype: np.dtype[Any], axis: int) -> NDArray[Any]:
    """The inverse of `pack_nibbles`."""
    pairs, axis = packed.view(np.uint8), axis % packed.ndim
    shape = (*pairs.shape[:axis], 2 * pairs.shape[axis], *pairs.shape[axis + 1 :])
    return np.stack([pairs & 15, pairs >> 4], axis + 1).reshape(shape).view(dtype)


def _norms(rows: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows), dtype=np.float64))
