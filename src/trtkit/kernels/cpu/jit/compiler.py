"""Turns a routine into an object file that stands alone."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types

from trtkit.kernels.cpu.gemm.microkernel import tile_module
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import ADDRESS, I64, VOID
from trtkit.kernels.cpu.jit.routines import Kernel, Routine
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.cpu.jit.vectors import PointerType


def compile_routine(routine: Routine, symbol: str) -> bytes:
    machine = host().machine()
    if isinstance(routine, Kernel):
        # numba has optimized the kernel, which only has to move into its entry.
        module, level = _kernel_module(routine, symbol), 0
    else:
        module, level = _parsed(tile_module(symbol, routine)), 2
    # Objects share one linker, so each shows only its entry.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_unrolling = options.loop_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


def _parsed(module: ir.Module) -> Any:
    module.triple, module.data_layout = host().triple, str(host().machine().target_data)
    return llvm.parse_assembly(str(module))


def _kernel_module(routine: Kernel, symbol: str) -> Any:
    module_name, name = routine.name.rsplit(".", 1)
    function = getattr(importlib.import_module(f"trtkit.kernels.cpu.{module_name}"), name)
    given = [key for key, _ in routine.parameters]
    if given != list(inspect.signature(function.py_func).parameters)[2:]:
        raise TypeError(f"{routine.name} does not take {given}")
    signature = (types.int64, types.int64, *(_numba_type(kind) for _, kind in routine.parameters))
    function.compile(signature)
    compiled = function.overloads[signature]

    # The entry reads each argument from a 64-bit word. numba's functions begin with places for a result and an error.
    entry_module = ir.Module()
    callee_type = compiled.target_context.call_conv.get_function_type(types.none, signature)
    callee = ir.Function(entry_module, callee_type, compiled.fndesc.mangled_name)
    entry = ir.Function(entry_module, ir.FunctionType(VOID, [ADDRESS, I64, I64]), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    words, task, thread = entry.args
    places = [builder.bitcast(builder.alloca(ADDRESS), kind) for kind in callee_type.args[:2]]
    values = [
        emit.read(builder, emit.offset(builder, words, I64, i), kind) for i, kind in enumerate(callee_type.args[4:])
    ]
    builder.call(callee, [*places, task, thread, *values])
    builder.ret_void()

    module = llvm.parse_assembly(function.inspect_llvm(signature))
    module.link_in(_parsed(entry_module))
    return module


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        record, *fields = kind
        return types.BaseTuple.from_types([_numba_type(field) for field in fields], record)
    return PointerType(kind) if isinstance(kind, str) else types.float32 if kind is float else types.int64
