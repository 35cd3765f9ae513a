"""Names the compiled routines, and finds their machine code in a cache on disk.

Loading needs only llvmlite. numba takes longer to start than a small model takes to answer, so it is imported only when
something must be compiled.
"""

from __future__ import annotations

import hashlib
import os
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from trtkit.home import home
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.panels import PANEL
from trtkit.model.limits import BLOCK_SIZE
from trtkit.progress import note, progress


@dataclass(frozen=True)
class Tile:
    """The inner loop for panels of one type."""

    dtype: str
    takes_codes: bool = False  # its inputs are 16-bit codes rather than float32
    widens_once: bool = False  # many rows share the work of turning the weights into codes

    @property
    def needs_rounders(self) -> bool:
        """Whether the weights become codes by a scale for each channel."""
        return self.takes_codes and self.dtype in ("bfloat16", "float16")

    @property
    def unit(self) -> float:
        """What its sums must be multiplied by."""
        return 1.0 if self.dtype != "float8_e4m3fn" else 1 / 32 if self.takes_codes else 256.0


@dataclass(frozen=True)
class Kernel:
    """A function of this package, for arguments of certain kinds. It is called as `(arguments, task, thread)`."""

    name: str  # module.function
    parameters: tuple[tuple[str, Any], ...]

    @classmethod
    def taking(cls, name: str, arguments: dict[str, Any]) -> Kernel:
        return cls(name, tuple((key, _kind(value)) for key, value in arguments.items()))


Routine = Tile | Kernel


def _kind(value: Any) -> Any:
    if isinstance(value, tuple):
        return (type(value), *map(_kind, value))
    if value is None or isinstance(value, np.ndarray):
        return "float32" if value is None else _name_of(value.dtype)
    return float if isinstance(value, float) else int


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works a name out anew each time, and a program has thousands of arguments."""
    return dtype.name


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from leaves(value)
        else:
            yield value


def as_word(value: Any) -> int:
    """An argument as the 64 bits that a kernel reads. A routine must be loaded."""
    if type(value) is int:
        return value
    if isinstance(value, np.ndarray):
        return value.ctypes.data if value.size else 0
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<f", value), "little")
    return _addresses[value] if isinstance(value, Routine) else int(value or 0)


_addresses: dict[Routine, int] = {}
_lock = threading.Lock()


def load(routines: Iterable[Routine]) -> None:
    with _lock:
        codes = {routine: _cached(routine) for routine in set(routines) - _addresses.keys()}
        if missing := [routine for routine, code in codes.items() if not code]:
            with progress("Compiling kernels for this CPU, to be kept for later runs", len(missing)) as advance:
                from trtkit.kernels.cpu.jit.compiler import compile_routine

                for routine in missing:
                    codes[routine] = compile_routine(routine, _symbol(routine))
                    _keep(routine, codes[routine])
                    advance(1)
        for code in codes.values():
            _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
        _linker().finalize_object()
        _addresses.update({routine: _linker().get_function_address(_symbol(routine)) for routine in codes})


@cache
def _linker() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())


def _symbol(routine: Routine) -> str:
    name = routine.name.replace(".", "_") if isinstance(routine, Kernel) else f"tile_{routine.dtype}"
    return f"{name}_{hashlib.sha256(repr(routine).encode()).hexdigest()[:12]}"


@cache
def _fingerprint() -> str:
    """Of everything that decides the machine code."""
    digest = hashlib.sha256(repr((host(), llvmlite.__version__, PANEL, BLOCK_SIZE)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _path(routine: Routine) -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home()) / "kernels" / _fingerprint() / _symbol(routine)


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
