"""Small pieces of LLVM IR that the intrinsics and the microkernel share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.jit.language import ROUNDER
from trtkit.kernels.cpu.jit.target import host

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, VOID = ir.FloatType(), ir.VoidType()
ADDRESS = I8.as_pointer()

# By NumPy's name.
ITEMS = {
    "float32": F32, "float16": I16, "bfloat16": I16, "float8_e4m3fn": I8, "uint8": I8,
    "int8": I8, "int16": I16, "int32": I32, "int64": I64,
}  # fmt: skip


def like(value: Any, item: Any) -> Any:
    """The type with as many lanes as `value`, of `item`."""
    return ir.VectorType(item, value.type.count) if isinstance(value.type, ir.VectorType) else item


def constant(kind: Any, number: float) -> Any:
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def offset(builder: Any, address: Any, item: Any, index: Any) -> Any:
    index = I64(index) if isinstance(index, int) else index
    return builder.bitcast(builder.gep(builder.bitcast(address, item.as_pointer()), [index]), ADDRESS)


def read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1, typ=kind)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def prefetch(builder: Any, address: Any, for_writing: bool = False) -> None:
    """Any address will do: a prefetch never faults."""
    call(builder, "llvm.prefetch.p0", VOID, address, I32(int(for_writing)), I32(3), I32(1))


def shuffle(builder: Any, first: Any, lanes: Iterable[int], second: Any = None) -> Any:
    picked = list(lanes)
    return builder.shuffle_vector(first, second or first, ir.VectorType(I32, len(picked))(picked))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return shuffle(builder, single, [0] * lanes)


def multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{first.type.count}f32", first.type, first, second, addend)


def pair_products(builder: Any, first: Any, second: Any) -> Any:
    """`pmaddwd`: the int32 dot product of each pair of int16."""
    words = ir.VectorType(I32, first.type.count // 2)
    name = "llvm.x86.avx512.pmaddw.d.512" if words.count == 16 else "llvm.x86.avx2.pmadd.wd"
    return call(builder, name, words, first, second)


def add_quad_products(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Adds dot products of bytes: of each four to int32 `sums` (`vpdpbusd`), or of each two to int16 (`pmaddubsw`)."""
    bits = sums.type.count * sums.type.element.width
    if sums.type.element == I32:
        operands = (builder.bitcast(operand, sums.type) for operand in (unsigned, signed))
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", sums.type, sums, *operands)
    name = "llvm.x86.avx512.pmaddubs.w.512" if bits == 512 else "llvm.x86.avx2.pmadd.ub.sw"
    return builder.add(sums, call(builder, name, sums.type, unsigned, builder.bitcast(signed, unsigned.type)))


def look_up_bytes(builder: Any, table: list[int], nibbles: Any) -> Any:
    """`pshufb`, in a table of 16."""
    kind = nibbles.type
    name = "llvm.x86.avx512.pshuf.b.512" if kind.count == 64 else "llvm.x86.avx2.pshuf.b"
    return call(builder, name, kind, kind(table * (kind.count // 16)), nibbles)


def rounded(builder: Any, values: Any) -> Any:
    """Words whose low halves hold the nearest integers."""
    return builder.bitcast(builder.fadd(values, constant(values.type, ROUNDER)), like(values, I32))


def fp8_bits(builder: Any, values: Any) -> Any:
    """Words whose low bytes hold `values`, each of which e4m3 can hold."""
    floats, words = values.type, like(values, I32)
    bits = builder.bitcast(values, words)
    size = builder.and_(bits, constant(words, 0x7FFFFFFF))
    normal = builder.sub(builder.lshr(size, constant(words, 20)), constant(words, (127 - 7) << 3))
    subnormal = rounded(builder, builder.fmul(builder.bitcast(size, floats), constant(floats, 2.0**9)))
    code = builder.select(builder.icmp_signed("<", normal, constant(words, 8)), subnormal, normal)
    return builder.or_(code, builder.and_(builder.lshr(bits, constant(words, 24)), constant(words, 128)))


def to_float32(builder: Any, values: Any, dtype: str) -> Any:
    """Items of `dtype`, or a vector of them, as float32."""
    floats, words = like(values, F32), like(values, I32)
    match dtype:
        case "float32":
            return values
        case "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(values, words), constant(words, 16)), floats)
        case "float16" if host().has("f16c") or not host().is_x86:
            return builder.fpext(builder.bitcast(values, like(values, ir.HalfType())), floats)
        case "float16":
            # Without the instruction LLVM would call a library that the process may lack.
            bits = builder.shl(builder.sext(values, words), constant(words, 13))
            bits = builder.and_(bits, constant(words, 0x8FFFE000))
            return builder.fmul(builder.bitcast(bits, floats), constant(floats, 2.0**112))
    raise ValueError(dtype)
