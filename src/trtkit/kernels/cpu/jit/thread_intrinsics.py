"""LLVM IR for the foreign calls and atomics of `language`."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.jit import emit, language
from trtkit.kernels.cpu.jit.emit import I32, I64, VOID
from trtkit.kernels.cpu.jit.numba_types import Intrinsics, plain, types
from trtkit.kernels.cpu.jit.target import host

INTRINSICS = Intrinsics()


@INTRINSICS.defines(language.invoke)
def _invoke(typing: Any, code: Any, arguments: Any) -> Any:
    def generate(builder: Any, address: Any, packed: Any) -> None:
        values = cgutils.unpack_tuple(builder, packed, len(arguments))
        signature = ir.FunctionType(VOID, [value.type for value in values])
        builder.call(builder.inttoptr(address, signature.as_pointer()), values)

    return types.none(types.int64, arguments), plain(generate)


def _cell(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, I64.as_pointer())


@INTRINSICS.defines(language.atomic_read)
def _atomic_read(typing: Any, cell: Any) -> Any:
    return types.int64(cell), plain(lambda builder, at: builder.load_atomic(_cell(builder, at), "acquire", 8, typ=I64))


@INTRINSICS.defines(language.atomic_write)
def _atomic_write(typing: Any, cell: Any, value: Any) -> Any:
    def generate(builder: Any, address: Any, value: Any) -> None:
        builder.store_atomic(value, _cell(builder, address), "release", 8)

    return types.none(cell, types.int64), plain(generate)


@INTRINSICS.defines(language.atomic_add)
def _atomic_add(typing: Any, cell: Any, value: Any) -> Any:
    def generate(builder: Any, address: Any, value: Any) -> None:
        builder.atomic_rmw("add", _cell(builder, address), value, "acq_rel")

    return types.none(cell, types.int64), plain(generate)


@INTRINSICS.defines(language.compare_and_swap)
def _compare_and_swap(typing: Any, cell: Any, expected: Any, value: Any) -> Any:
    def generate(builder: Any, address: Any, expected: Any, value: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_cell(builder, address), expected, value, "acq_rel", "acquire"), 1)

    return types.boolean(cell, types.int64, types.int64), plain(generate)


@INTRINSICS.defines(language.pause)
def _pause(typing: Any) -> Any:
    def generate(builder: Any) -> None:
        if host().is_x86:
            emit.call(builder, "llvm.x86.sse2.pause", VOID)
        elif host().triple.startswith(("aarch64", "arm64")):
            emit.call(builder, "llvm.aarch64.isb", VOID, I32(15))

    return types.none(), plain(generate)
