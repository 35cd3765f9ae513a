"""Samples tokens from rows of logits: as the last kernel of a step, on all its threads, or one at a time."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu import sampling
from trtkit.kernels.cpu.jit.program import KernelCall, LateArray, Program
from trtkit.kernels.cpu.memory import reserve
from trtkit.kernels.cpu.sampling import RUN, UNIFORM_STEPS


class SamplingTask(NamedTuple):
    row: int
    temperature: float  # 0 takes the first of the likeliest
    top_p: float
    min_p: float
    uniform: float  # the token is the first at which the cumulative probability passes this


class Sampler:
    """Adds a kernel call to `program`, for up to `rows` tasks on rows of up to `width` logits."""

    def __init__(self, program: Program, width: int, rows: int, threads: int) -> None:
        self.width, self._count = width, program.counter()
        self._logits = LateArray()
        self._settings = np.zeros(3 * rows, np.float32)  # for each task: temperature, top-p and min-p
        self._places = np.zeros(3 * rows, np.int64)  # its row's start and width, and its random number
        self._tokens = np.zeros(rows, np.int64)
        stride = (width // RUN + 2) * RUN  # of the two scratch rows that each thread has
        self.call = KernelCall(
            sampling.sample,
            logits=self._logits,
            settings=self._settings,
            places=self._places,
            tokens=self._tokens,
            scratch=reserve(2 * threads * stride),
            stride=stride,
        )
        program.add(self.call, self._count)

    def set_tasks(self, logits: NDArray[np.float32], tasks: Sequence[SamplingTask]) -> None:
        """`logits` are contiguous, and need hold nothing until the kernel runs."""
        rows, width = logits.shape
        settings: list[float] = []
        places: list[int] = []
        for task in tasks:
            if not 0 <= task.row < rows or width > self.width:
                raise ValueError("A sampling task lies outside the logits.")
            settings += (task.temperature, task.top_p, task.min_p)
            places += (task.row * width, width, int(task.uniform * UNIFORM_STEPS))
        self._settings[: len(settings)], self._places[: len(places)] = settings, places
        self._count[0] = len(tasks)
        self._logits.point_to(logits)

    def sampled_tokens(self) -> list[int]:
        tokens: list[int] = self._tokens[: self._count[0]].tolist()
        return tokens


_own = threading.local()


def sample(logits: NDArray[np.float32], task: SamplingTask) -> int:
    """From one row, on this thread."""
    sampler: Sampler | None = getattr(_own, "sampler", None)
    if sampler is None or sampler.width < len(logits):
        sampler = Sampler(Program(), len(logits), 1, 1)
        sampler.call.load()
        _own.sampler = sampler
    logits = np.ascontiguousarray(logits, np.float32)
    sampler.set_tasks(logits[None], [task])
    sampler.call(0, 0)
    return sampler.sampled_tokens()[0]
