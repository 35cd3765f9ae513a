"""Compiles routines in several processes at once, since numba keeps to one core.

The others hand their code over through the cache. Whatever they fail to leave there, this process compiles itself.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from tempfile import TemporaryFile

from trtkit.kernels.cpu.jit import code_cache
from trtkit.kernels.cpu.jit.cores import default_threads
from trtkit.kernels.cpu.jit.routines import Routine, SpecializedKernel

_MOST_PROCESSES = 4  # then the wait is for the longest routine alone
_LEAST_SHARE = 4  # routines, to be worth a process's start
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import compile_share; compile_share()"


def compile_all(routines: Sequence[Routine]) -> Iterator[tuple[Routine, bytes]]:
    processes = max(1, min(default_threads(), _MOST_PROCESSES, len(routines) // _LEAST_SHARE))
    routines = sorted(routines, key=_size, reverse=True)
    own, *shares = (routines[first::processes] for first in range(processes))
    with ExitStack() as stack:
        others = []
        for share in shares:
            with suppress(OSError):
                others.append(stack.enter_context(_start(share)))
                stack.callback(others[-1].kill)
        yield from ((routine, _code(routine)) for routine in own)
        for other in others:
            other.wait()
    yield from ((routine, _code(routine)) for share in shares for routine in share)


def compile_share() -> None:
    for routine in pickle.load(sys.stdin.buffer):
        _code(routine)


def _start(share: Sequence[Routine]) -> subprocess.Popen[bytes]:
    with TemporaryFile() as file:
        pickle.dump(share, file)
        file.seek(0)
        command = [sys.executable or "", "-c", _PROGRAM, *map(str, filter(None, sys.path))]
        return subprocess.Popen(command, stdin=file, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _code(routine: Routine) -> bytes:
    if not (code := code_cache.cached(routine)):
        from trtkit.kernels.cpu.jit.compiler import compile_routine

        code_cache.keep(routine, code := compile_routine(routine))
    return code


def _size(routine: Routine) -> tuple[int, str]:
    """A kernel with more arguments tends to take longer."""
    return len(repr(routine.argument_types)) if isinstance(routine, SpecializedKernel) else 0, routine.symbol
