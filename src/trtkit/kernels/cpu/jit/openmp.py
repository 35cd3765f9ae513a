"""Runs a program on the OpenMP threads that torch has, for kernels that take turns with torch's own.

Both kinds of threads spin while they wait, so a team of ours beside torch's would fight it for the cores.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.jit.language import Address, Longs, atomic_read, compare_and_swap, invoke, kernel
from trtkit.kernels.cpu.jit.loader import address_of
from trtkit.kernels.cpu.jit.program import KernelCall, Launch, load_calls
from trtkit.kernels.cpu.jit.worker_loop import ARGUMENTS, CODE, COUNTER, LAUNCH_WORDS, LINE, TIMES

# Places on the board that the threads share, in words.
_CURRENT, _TASKS, _RUN, _NEXT_TASK, _NEXT_THREAD = 0, 1, 2, LINE, 2 * LINE
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_RUNS_PER_THREAD = 4  # long runs of tasks read long streams of weights, and short ones even out the threads


class OpenMpTeam:
    """For one thread at a time. Without an OpenMP runtime in the process, that thread does all the work."""

    def __init__(self, threads: int) -> None:
        self._parallel = _parallel_address()
        self.threads = threads if self._parallel else 1
        self._board = np.zeros(3 * LINE, np.int64)

    def prepare(self, launches: Sequence[Launch], counts: NDArray[np.int64]) -> Callable[[], None]:
        """The function that runs them in order. It is bound in advance, as a small GEMM takes only microseconds."""
        table = np.zeros((len(launches), LAUNCH_WORDS), np.int64)
        member = KernelCall(_member, board=self._board, launches=table)
        lead = KernelCall(
            _lead,
            board=self._board,
            launches=table,
            launch_count=len(table),
            counts=counts,
            threads=self.threads,
            parallel=self._parallel,
            member=member.kernel,
            member_arguments=member.words,
        )
        load_calls([lead, member, *(launch.call for launch in launches)])
        table[:] = [(address_of(x.call.kernel), x.call.words.ctypes.data, x.counter, x.times) for x in launches]
        run = partial(_Entry(address_of(lead.kernel)), lead.words.ctypes.data, 0, 0)
        vars(run)["keeps_alive"] = lead, launches
        return run


def _parallel_address() -> int:
    """Of `GOMP_parallel(function, argument, threads, flags)`, which GCC's, LLVM's and Intel's runtimes all have."""
    function = None if sys.platform == "win32" else getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    return (ctypes.cast(function, ctypes.c_void_p).value or 0) if function else 0


@kernel
def _take(counter: Longs, count: int) -> int:
    while True:
        first = atomic_read(counter)
        if compare_and_swap(counter, first, first + count):
            return first


@kernel
def _member(_: int, __: int, board: Longs, launches: Longs) -> None:
    """OpenMP passes only the arguments' words, so the first two parameters hold nothing."""
    thread, launch = _take(board + _NEXT_THREAD, 1), launches + board[_CURRENT] * LAUNCH_WORDS
    tasks, run = board[_TASKS], board[_RUN]
    first = _take(board + _NEXT_TASK, run)
    while first < tasks:
        for task in range(first, min(first + run, tasks)):
            invoke(launch[CODE], (launch[ARGUMENTS], task, thread))
        first = _take(board + _NEXT_TASK, run)


@kernel
def _lead(
    _: int,
    thread: int,
    board: Longs,
    launches: Longs,
    launch_count: int,
    counts: Longs,
    threads: int,
    parallel: Address,
    member: Address,
    member_arguments: Longs,
) -> None:
    for index in range(launch_count):
        launch = launches + index * LAUNCH_WORDS
        tasks = counts[launch[COUNTER]] * launch[TIMES]
        if tasks <= 1 or threads == 1:
            for task in range(tasks):
                invoke(launch[CODE], (launch[ARGUMENTS], task, thread))
            continue
        board[_CURRENT], board[_TASKS], board[_NEXT_TASK], board[_NEXT_THREAD] = index, tasks, 0, 0
        board[_RUN] = max(1, tasks // (threads * _RUNS_PER_THREAD))
        invoke(parallel, (member, member_arguments, threads, 0))
