"""The threads that run a program, each in one foreign call without the GIL."""

from __future__ import annotations

import ctypes
import sys
import threading

import numpy as np

from trtkit.kernels.cpu.jit import worker_loop
from trtkit.kernels.cpu.jit.loader import address_of
from trtkit.kernels.cpu.jit.program import KernelCall, Program, load_calls
from trtkit.kernels.cpu.jit.worker_loop import IN_STEP, LAUNCH_WORDS, LINE, QUEUES, ThreadTeam
from trtkit.kernels.cpu.memory import reserve


class KernelThreads:
    """The thread that calls `run` leads, and the others follow. A follower sleeps on its alarm between steps."""

    def __init__(self, program: Program, threads: int) -> None:
        self._program = program
        self._board = reserve(QUEUES + LINE * threads, np.int64)
        table = np.zeros((len(program.launches), LAUNCH_WORDS), np.int64)
        team = ThreadTeam(self._board, table, threads, _yield_address())
        self._lead = KernelCall(worker_loop.lead, team=team, counts=program.counts, launch_count=len(table))
        self._follow = KernelCall(worker_loop.follow, team=team)
        load_calls([self._lead, self._follow, *(launch.call for launch in program.launches)])
        table[:] = [
            (address_of(call.kernel), call.words.ctypes.data, counter, times)
            for call, counter, times in program.launches
        ]

        self._closed = False
        self._alarms = [threading.Event() for _ in range(1, threads)]
        for thread, alarm in enumerate(self._alarms, 1):
            threading.Thread(target=self._serve, args=(thread, alarm), name="trtkit-cpu", daemon=True).start()

    def run(self) -> None:
        try:
            self._board[IN_STEP] = 1
            self._wake()
            self._lead(0, 0)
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
