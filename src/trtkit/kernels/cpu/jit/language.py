# mypy: disable-error-code="empty-body"
"""The language that kernels are written in: pointers, vectors of LANES floats, and atomics.

These are declarations, which editors and mypy follow and which import nothing heavy. `compiler` swaps each for its
numba intrinsic, so numba is imported only when a kernel has to be compiled.

A kernel takes integers, floats, pointers and named tuples of them. An argument that is a NumPy array in Python is a
pointer to its first item in the kernel, and None or an empty array is a null pointer. `pointer + n` advances by n
items, `pointer[n]` reads or writes one, and `if pointer` tests for null. Nothing checks bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

LANES = 16  # float32 values in a vector, which LLVM spreads over as many registers as it takes
CACHE_LINE = 64
ROUNDER = 1.5 * 2**23  # the magic number of rounding: adding it to a float32 leaves the nearest integer in the low bits

Pointer: TypeAlias = Any
Floats: TypeAlias = Any  # float32
Codes: TypeAlias = Any  # quantized values, or float32 where nothing is quantized
Ints: TypeAlias = Any  # int32
Longs: TypeAlias = Any  # int64
Bytes: TypeAlias = Any
Float32: TypeAlias = Any  # a scalar. numba computes in float64 once it meets a Python float.
Address: TypeAlias = Any  # of machine code. Python passes a `Routine` in its place, or 0 for none.

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Marks a function for numba. Other kernels inline it, and Python reaches it through a `KernelCall`."""
    vars(function)["is_kernel"] = True
    return function


def is_kernel(value: object) -> bool:
    return hasattr(value, "is_kernel")


class Vector(Protocol):
    """LANES float32 values. Beside a vector, a number stands for a vector full of it."""

    def __add__(self, other: Operand) -> Vector: ...
    def __sub__(self, other: Operand) -> Vector: ...
    def __mul__(self, other: Operand) -> Vector: ...
    def __truediv__(self, other: Operand) -> Vector: ...
    def __radd__(self, other: float) -> Vector: ...
    def __rsub__(self, other: float) -> Vector: ...
    def __rmul__(self, other: float) -> Vector: ...
    def __rtruediv__(self, other: float) -> Vector: ...


Operand: TypeAlias = Vector | float


# Memory


def as_floats(pointer: Pointer) -> Floats: ...


def as_ints(pointer: Pointer) -> Ints: ...


def address(pointer: Pointer) -> int: ...


def cast_like(pointer: Pointer, example: Pointer) -> Pointer: ...


def load(pointer: Floats, count: int) -> Vector:
    """The first `count` floats, or LANES if that is fewer, and then zeros."""


def load_float16(pointer: Pointer) -> Vector:
    """LANES consecutive float16 values."""


def store(pointer: Floats, vector: Vector, count: int) -> None:
    """Writes the first `count` lanes, or all if that is fewer."""


def load_half(pointer: Pointer, half: int) -> Vector:
    """The first or the second of each of LANES pairs, as in a panel."""


def store_codes(pointer: Codes, vector: Vector) -> None:
    """Writes a whole vector, rounded if the pointer is to integers. FP8 values must be rounded already."""


def dot_codes(first: Codes, second: Codes, count: int) -> int:
    """The dot product of `count` int16 values, modulo 2 ** 32. It reads whole vectors."""


def copy(target: Pointer, source: Pointer, count: int) -> None: ...


def transpose(target: Pointer, source: Pointer) -> None:
    """Copies a PANEL by PANEL square that is stored in pairs, rows to columns."""


def prefetch(pointer: Pointer) -> None:
    """Any address will do: a prefetch never faults."""


def prefetch_for_writing(pointer: Pointer) -> None: ...


# Arithmetic


def full(value: float) -> Vector: ...


def lane_numbers() -> Vector:
    """0, 1, 2 and so on."""


def fma(first: Operand, second: Operand, addend: Operand) -> Vector: ...


def maximum(first: Operand, second: Operand) -> Vector:
    """The second, if either is NaN."""


def where_less(left: Operand, right: Operand, then: Operand, otherwise: Operand) -> Vector: ...


def magnitude(vector: Vector) -> Vector: ...


def square_root(vector: Vector) -> Vector: ...


def leading_power(vector: Vector) -> Vector:
    """The greatest power of two that is not above the magnitude."""


def exp(value: Operand) -> Vector:
    """Within 2e-7 of the true value, relatively. Arguments are held to ±60, which keeps slow subnormals out of sums."""


def exp2(value: Operand) -> Vector:
    """2 to a power of at most 0, within 2e-7. Below -80 it is exactly zero, which keeps slow subnormals out of sums."""


def lane_sum(vector: Vector) -> Float32: ...


def lane_maximum(vector: Vector) -> Float32: ...


def first_lane(vector: Vector) -> Float32: ...


def flush_subnormals() -> int:
    """Makes this thread take subnormals for zero, on x86, where they are slow. Returns the mode to restore."""


def restore_float_mode(mode: int) -> None: ...


# Calls and threads


def invoke(code: Address, arguments: tuple[Any, ...]) -> None:
    """Calls the C function at an address with pointers and integers."""


def atomic_read(cell: Longs) -> int: ...


def atomic_write(cell: Longs, value: int) -> None: ...


def atomic_add(cell: Longs, value: int) -> None: ...


def compare_and_swap(cell: Longs, expected: int, value: int) -> bool: ...


def pause() -> None:
    """Tells the processor that this thread is only waiting."""
