"""Names the kinds of machine code: kernels, which numba compiles, and a GEMM's inner loops, which are LLVM IR."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from trtkit.kernels.groupwise import INT4_OFFSET, PANEL, WORD_CODES, GroupwiseLayout

FP4_OFFSET = 12  # makes twice any FP4 value an unsigned byte


@dataclass(frozen=True)
class Microkernel:
    """A GEMM's inner loop, for panels of one element type."""

    dtype: str  # by NumPy's name
    takes_codes: bool = False  # it multiplies int16 codes rather than float32
    # For a GEMM rather than for attention. It prefetches in streams, and makes codes once for many rows.
    for_weights: bool = False

    @property
    def needs_rounders(self) -> bool:
        """Whether it quantizes the weights as it reads them, by a scale for each output channel."""
        return self.takes_codes and self.dtype in ("bfloat16", "float16")

    @property
    def pair_bytes(self) -> int:
        """Of a panel, for each pair of inputs."""
        return 2 * PANEL * np.dtype(self.dtype).itemsize

    @property
    def unit(self) -> float:
        """What its sums must be multiplied by. FP8 is read in 32nds as codes, and 256 times too small as floats."""
        if self.dtype != "float8_e4m3fn":
            return 1.0
        return 1 / 32 if self.takes_codes else 256.0

    @property
    def symbol(self) -> str:
        return _symbol(f"microkernel_{self.dtype}", self)


@dataclass(frozen=True)
class GroupwiseMicrokernel:
    """The same for panels with group scales, which it applies itself."""

    layout: GroupwiseLayout
    takes_codes: bool = False
    for_weights = True
    needs_rounders = False

    @property
    def pair_bytes(self) -> int:
        return self.layout.record.itemsize * 2 // self.layout.group_size

    @property
    def unit(self) -> float:
        """`groupwise_decode` reads some codes as an integer's top byte, FP4 doubled, and e4m3 256 times too small."""
        return self._code_unit * (256 if self.layout.scale_dtype.name == "float8_e4m3fn" else 1)

    @property
    def _code_unit(self) -> float:
        in_int16 = {"int4": 1.0, "fp4": 2.0**-9, "int8": 1.0}
        in_float32 = {"int4": 2.0**-24, "fp4": 2.0**-25, "int8": 1.0, "fp8": 256.0}
        return (in_int16 if self.takes_codes else in_float32)[self.layout.element]

    @property
    def symbol(self) -> str:
        return _symbol(f"groupwise_microkernel_{self.layout.element}", self)


@dataclass(frozen=True, kw_only=True)
class ByteMicrokernel(GroupwiseMicrokernel):
    """The same for 4-bit weights, with inputs that are rounded to 8 bits."""

    takes_codes: bool = True
    run_inputs: int  # whose products are summed as integers
    has_vnni: bool
    winograd: bool = False  # it needs VNNI, and 32 registers

    @property
    def winograd_words(self) -> int:
        """How many of a run's words take Winograd's inner product. With more, the adders would hold it up."""
        return min(self.run_inputs // WORD_CODES, 3) if self.winograd else 0

    @property
    def max_code(self) -> int:
        """Of an input. Winograd's inner product adds a weight to it, within the byte."""
        return 127 - (7 if self.layout.element == "int4" else FP4_OFFSET) * self.winograd

    @property
    def weight_offset(self) -> int:
        return INT4_OFFSET if self.layout.element == "int4" else FP4_OFFSET

    @property
    def _code_unit(self) -> float:
        return 1.0 if self.layout.element == "int4" else 0.5


@dataclass(frozen=True)
class ByteQuantizer:
    """Rounds a K tile of one row of inputs for a microkernel."""

    microkernel: ByteMicrokernel

    @property
    def symbol(self) -> str:
        return _symbol("byte_quantizer", self)


@dataclass(frozen=True)
class SpecializedKernel:
    """A kernel for arguments of certain types. Its machine code is called as `(argument words, task, thread)`."""

    function: Callable[..., None]
    # For each argument: int, float, the dtype name of a pointer, or a named tuple's class and then its fields' types.
    argument_types: tuple[Any, ...]

    @classmethod
    def taking(cls, function: Callable[..., None], arguments: Iterable[Any]) -> SpecializedKernel:
        return cls(function, tuple(map(_type_of, arguments)))

    @property
    def symbol(self) -> str:
        return _symbol(self.function.__name__, (self.function.__module__, self.argument_types))


AnyMicrokernel = Microkernel | GroupwiseMicrokernel
Routine = AnyMicrokernel | ByteQuantizer | SpecializedKernel


def _symbol(name: str, identity: object) -> str:
    return f"{name}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return (type(value), *map(_type_of, value))
    if value is None or isinstance(value, np.ndarray):
        return "float32" if value is None else _name_of(value.dtype)
    return float if isinstance(value, float) else int


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works a name out anew each time, and a program has thousands of arguments."""
    return dtype.name
