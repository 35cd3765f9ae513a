"""Routines' machine code on disk, for this processor and these sources."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from trtkit.home import home
from trtkit.kernels import groupwise
from trtkit.kernels.cpu.jit.routines import Routine
from trtkit.kernels.cpu.jit.target import host
from trtkit.model.limits import BLOCK_SIZE
from trtkit.progress import note


def cached(routine: Routine) -> bytes:
    """Empty unless the file is there and whole."""
    with suppress(OSError):
        stored = _path(routine).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return b""


def keep(routine: Routine, code: bytes) -> None:
    # A file that is cut short, or that another process is writing, fails its checksum and is compiled again.
    path = _path(routine)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    except OSError:
        _warn_of_no_cache(path.parent.parent)


@cache
def _fingerprint() -> str:
    """Of everything that decides the machine code."""
    digest = hashlib.sha256(repr((host(), llvmlite.__version__, BLOCK_SIZE)).encode())
    for source in Path(groupwise.__file__), *sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _path(routine: Routine) -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home()) / "kernels" / _fingerprint() / routine.symbol


@cache
def _warn_of_no_cache(folder: Path) -> None:
    note(f"Cannot write to {folder}, so kernels will be compiled on every start. Set TRTKIT_HOME to a writable folder.")
