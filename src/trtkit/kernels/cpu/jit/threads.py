"""A flat program of kernel calls, and the threads that run it with one foreign call each."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.jit import routines
from trtkit.kernels.cpu.jit.routines import Kernel, Routine, as_word, leaves
from trtkit.kernels.cpu.records import Longs, reserve

# Places on the board that threads share, in words. What one thread writes has cache lines of its own.
LINE = 16
IN_STEP, CURRENT, DONE, RUNS = range(0, 4 * LINE, LINE)
STAGE_WORDS = 4  # code, arguments, which counter, tasks for each unit of it
COUNTERS = 1024

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Team(NamedTuple):
    board: Longs
    stages: Longs
    threads: int
    yield_core: int


class Call:
    """A kernel with its arguments, which it keeps alive."""

    def __init__(self, name: str, **arguments: Any) -> None:
        self.kernel = Kernel.taking(name, arguments)
        self.values = list(leaves(arguments.values()))
        self.words = np.zeros(len(self.values), np.int64)

    def routines(self) -> list[Routine]:
        return [self.kernel, *(value for value in self.values if isinstance(value, Routine))]

    def bind(self) -> None:
        self.words[:] = [as_word(value) for value in self.values]

    def __call__(self, task: int, thread: int) -> None:
        _Entry(as_word(self.kernel))(self.words.ctypes.data, task, thread)


class Program:
    """Stages, each a number of independent tasks that is read from a counter when the stage begins."""

    def __init__(self) -> None:
        self.stages: list[tuple[Call, int, int]] = []
        self.counts = reserve(COUNTERS, np.int64)
        self._unused = iter(self.counts.reshape(-1, 1))
        self.once = self.counter()
        self.at_start = self.counter()  # 1 in the first step, and then 0
        self.once[0] = self.at_start[0] = 1

    def counter(self) -> NDArray[np.int64]:
        counter: NDArray[np.int64] = next(self._unused)
        return counter

    def add(self, call: Call, counter: NDArray[np.int64], times: int = 1) -> None:
        self.stages.append((call, (as_word(counter) - as_word(self.counts)) // counter.itemsize, times))


class Pool:
    def __init__(self, program: Program, threads: int) -> None:
        self._program = program
        self._board = reserve(RUNS + LINE * threads, np.int64)
        table = np.zeros((len(program.stages), STAGE_WORDS), np.int64)
        team = Team(self._board, table, threads, _yield_address())
        self._lead, self._follow = (
            Call("jit.worker_loop.lead", team=team, counts=program.counts),
            Call("jit.worker_loop.follow", team=team),
        )
        calls = [self._lead, self._follow, *(call for call, _, _ in program.stages)]
        routines.load(routine for call in calls for routine in call.routines())
        for call in calls:
            call.bind()
        table[:] = [(as_word(call.kernel), as_word(call.words), *tasks) for call, *tasks in program.stages]

        self._closed = False
        self._alarms = [threading.Event() for _ in range(1, threads)]
        for thread, alarm in enumerate(self._alarms, 1):
            threading.Thread(target=self._serve, args=(thread, alarm), name="trtkit-cpu", daemon=True).start()

    def run(self) -> None:
        try:
            self._board[IN_STEP] = 1
            self._wake()
            self._lead(len(self._program.stages), 0)
            self._program.at_start[0] = 0
        finally:
            self._board[IN_STEP] = 0

    def close(self) -> None:
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()

    def _serve(self, thread: int, alarm: threading.Event) -> None:
        while not self._closed:
            alarm.wait()
            self._follow(0, thread)
            alarm.clear()
            # A step that began as this thread was leaving found the alarm still set.
            if self._board[IN_STEP]:
                alarm.set()


def _yield_address() -> int:
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def default_threads(root: Path = Path("/")) -> int:
    """A thread for each core that this process may use, and no more than its container's quota pays for."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Hardware threads of one core share its vector units, so a second one only gets in the way.
    cores = {_words(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings") or cpu for cpu in cpus}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> list[int]:
    groups = root / "sys/fs/cgroup"
    own = next((Path(line[4:]) for line in _words(root / "proc/self/cgroup") if line.startswith("0::/")), Path())
    limits = [_words(groups / folder / "cpu.max") for folder in (own, *own.parents)]
    limits.append(_words(groups / "cpu/cpu.cfs_quota_us") + _words(groups / "cpu/cpu.cfs_period_us"))
    return [round(int(limit[0]) / int(limit[1])) for limit in limits if len(limit) == 2 and limit[0].isdigit()]


def _words(path: Path) -> tuple[str, ...]:
    with suppress(OSError):
        return tuple(path.read_text().split())
    return ()
