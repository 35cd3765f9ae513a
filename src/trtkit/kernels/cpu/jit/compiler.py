"""Turns a routine into an object file that stands alone. Importing this module imports numba."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from trtkit.kernels.cpu.gemm.byte_inputs import ByteQuantizerEmitter
from trtkit.kernels.cpu.gemm.byte_microkernel import ByteEmitter
from trtkit.kernels.cpu.gemm.groupwise_microkernel import GroupwiseEmitter
from trtkit.kernels.cpu.gemm.microkernel import MicrokernelEmitter
from trtkit.kernels.cpu.gemm.winograd_bytes import WinogradByteEmitter
from trtkit.kernels.cpu.jit import emit, math_intrinsics, memory_intrinsics, thread_intrinsics
from trtkit.kernels.cpu.jit.emit import ADDRESS, I64, VOID
from trtkit.kernels.cpu.jit.language import is_kernel
from trtkit.kernels.cpu.jit.numba_types import PointerType, njit, types
from trtkit.kernels.cpu.jit.routines import (
    ByteMicrokernel,
    ByteQuantizer,
    GroupwiseMicrokernel,
    Microkernel,
    Routine,
    SpecializedKernel,
)
from trtkit.kernels.cpu.jit.target import host

INTRINSICS = math_intrinsics.INTRINSICS | memory_intrinsics.INTRINSICS | thread_intrinsics.INTRINSICS
EMITTERS: dict[type, Any] = {
    Microkernel: MicrokernelEmitter,
    GroupwiseMicrokernel: GroupwiseEmitter,
    ByteMicrokernel: ByteEmitter,
    ByteQuantizer: ByteQuantizerEmitter,
}

# Compiled kernels use nothing of numba's or Python's at run time, so they load without either.
_jit = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


def compile_routine(routine: Routine) -> bytes:
    machine, symbol = host().machine(), routine.symbol
    if isinstance(routine, SpecializedKernel):
        # numba has optimized the kernel, which only has to move into its entry.
        module, level = kernel_module(routine), 0
    else:
        module, level = emitted_module(routine), 2
    # Objects share one linker, so each shows only its entry.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_unrolling = options.loop_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


def emitted_module(routine: Routine) -> Any:
    module = ir.Module()
    if isinstance(routine, ByteMicrokernel) and routine.winograd:
        WinogradByteEmitter(module, routine).emit()
    else:
        EMITTERS[type(routine)](module, routine).emit()
    return _parsed(module)


def kernel_module(routine: SpecializedKernel) -> Any:
    """numba's code for the kernel, and a C entry that reads each argument from a 64-bit word.

    This rests on a convention that numba keeps private: a function has a mangled name, and takes a place for its
    result, a place for an error, and then its arguments, with each tuple spread out into its fields.
    """
    dispatcher = dispatcher_of(routine.function)
    signature = (types.int64, types.int64, *map(_numba_type, routine.argument_types))
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]

    entry_module = ir.Module()
    callee_type = compiled.target_context.call_conv.get_function_type(types.none, signature)
    callee = ir.Function(entry_module, callee_type, compiled.fndesc.mangled_name)
    result_type, error_type, _task_type, _thread_type, *leaf_types = callee_type.args
    entry = ir.Function(entry_module, ir.FunctionType(VOID, [ADDRESS, I64, I64]), routine.symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    words, task, thread = entry.args
    unused = [builder.bitcast(builder.alloca(ADDRESS), kind) for kind in (result_type, error_type)]
    leaves = [emit.read(builder, emit.offset(builder, words, I64, i), kind) for i, kind in enumerate(leaf_types)]
    builder.call(callee, [*unused, task, thread, *leaves])
    builder.ret_void()

    module = llvm.parse_assembly(dispatcher.inspect_llvm(signature))
    module.link_in(_parsed(entry_module))
    return module


@cache
def dispatcher_of(function: Callable[..., Any]) -> Any:
    """numba's form of a kernel: a copy whose globals name intrinsics and other dispatchers, not plain functions."""
    scope = dict(function.__globals__)
    for name in {line.argval for line in dis.get_instructions(function) if line.opname == "LOAD_GLOBAL"}:
        if inspect.isfunction(callee := scope.get(name)):
            scope[name] = dispatcher_of(callee) if is_kernel(callee) else INTRINSICS.get(callee, callee)
    return _jit(FunctionType(function.__code__, scope, argdefs=function.__defaults__))


def _parsed(module: ir.Module) -> Any:
    module.triple, module.data_layout = host().triple, str(host().machine().target_data)
    return llvm.parse_assembly(str(module))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        record, *fields = kind
        return types.BaseTuple.from_types([_numba_type(field) for field in fields], record)
    if isinstance(kind, str):
        return PointerType(kind)
    return types.float32 if kind is float else types.int64
