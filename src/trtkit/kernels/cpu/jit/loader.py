"""Loads routines' machine code from a cache on disk, and compiles what is missing.

Loading needs only llvmlite. numba takes longer to start than a small model takes to answer, so it is imported only when
something must be compiled.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from trtkit.home import home
from trtkit.kernels import groupwise
from trtkit.kernels.cpu.jit.routines import Routine
from trtkit.kernels.cpu.jit.target import host
from trtkit.model.limits import BLOCK_SIZE
from trtkit.progress import note, progress

_addresses: dict[Routine, int] = {}
_lock = threading.Lock()


def load(routines: Iterable[Routine]) -> None:
    with _lock:
        codes = {routine: _cached(routine) for routine in set(routines) - _addresses.keys()}
        if missing := [routine for routine, code in codes.items() if not code]:
            with progress("Compiling kernels for this CPU, to be kept for later runs", len(missing)) as advance:
                from trtkit.kernels.cpu.jit.compiler import compile_routine

                for routine in missing:
                    codes[routine] = compile_routine(routine)
                    _keep(routine, codes[routine])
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


@cache
def _fingerprint() -> str:
    """Of everything that decides the machine code."""
    digest = hashlib.sha256(repr((host(), llvmlite.__version__, BLOCK_SIZE)).encode())
    for source in Path(groupwise.__file__), *sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _path(routine: Routine) -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home()) / "kernels" / _fingerprint() / routine.symbol


def _cached(routine: Routine) -> bytes:
    """Empty unless the file is there and whole."""
    with suppress(OSError):
        stored = _path(routine).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return b""


def _keep(routine: Routine, code: bytes) -> None:
    # A file that is cut short, or that another process is writing, fails its checksum and is compiled again.
    path = _path(routine)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    except OSError:
        _warn_of_no_cache(path.parent.parent)


@cache
def _warn_of_no_cache(folder: Path) -> None:
    note(f"Cannot write to {folder}, so kernels will be compiled on every start. Set TRTKIT_HOME to a writable folder.")
