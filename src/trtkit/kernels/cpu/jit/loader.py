"""Loads routines' machine code from a cache on disk, and compiles what is missing.

Loading needs only llvmlite. numba takes longer to start than a small model takes to answer, so it is imported only when
something must be compiled.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from trtkit.kernels.cpu.jit.code_cache import cached
from trtkit.kernels.cpu.jit.routines import Routine
from trtkit.kernels.cpu.jit.target import host
from trtkit.progress import progress

_addresses: dict[Routine, int] = {}
_lock = threading.Lock()


def load(routines: Iterable[Routine]) -> None:
    with _lock:
        codes = {routine: cached(routine) for routine in set(routines) - _addresses.keys()}
        if missing := [routine for routine, code in codes.items() if not code]:
            with progress("Compiling kernels for this CPU, to be kept for later runs", len(missing)) as advance:
                from trtkit.kernels.cpu.jit.compile_pool import compile_all

                for routine, code in compile_all(missing):
                    codes[routine] = code
                    advance(1)
        for code in codes.values():
            _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
        _linker().finalize_object()
        _addresses.update({routine: _linker().get_function_address(routine.symbol) for routine in codes})


def address_of(routine: Routine) -> int:
    """Of a routine that has been loaded."""
    return _addresses[routine]


@cache
def _linker() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
