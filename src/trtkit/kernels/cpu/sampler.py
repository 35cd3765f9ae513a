"""Samples tokens from rows of logits: as the last kernel of a step, on all its threads, or one at a time."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.jit import routines
from trtkit.kernels.cpu.jit.threads import Call, Program
from trtkit.kernels.cpu.records import reserve

RUN = 512  # unnormalized probabilities that are summed together
UNIFORM_STEPS = 2**53
NOT_FINITE = -1  # in place of a token


class SamplingTask(NamedTuple):
    row: int
    temperature: float  # 0 takes the first of the likeliest
    top_p: float
    min_p: float
    uniform: float  # the token is the first at which the cumulative probability passes this


class Sampler:
    """Adds a kernel call to `program`, for up to `rows` tasks on rows of up to `width` logits."""

    def __init__(self, program: Program, width: int, rows: int, threads: int) -> None:
        self.width, self.max_tasks, self._count = width, rows, program.counter()
        self._settings, self._places = np.zeros(3 * rows, np.float32), np.zeros(3 * rows, np.int64)
        self._tokens, stride = np.zeros(rows, np.int64), (width // RUN + 2) * RUN
        self.call = Call(
            "sampling.sample", logits=self._settings, settings=self._settings, places=self._places, tokens=self._tokens,
            scratch=reserve(2 * threads * stride), stride=stride,
        )  # fmt: skip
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
        self._count[0], self.call.words[0] = len(tasks), logits.ctypes.data

    # TRANSITIONAL: begin
    order = set_tasks
    # TRANSITIONAL: end

    def sampled_tokens(self) -> list[int]:
        tokens: list[int] = self._tokens[: self._count[0]].tolist()
        return tokens


_own = threading.local()


def sample(logits: NDArray[np.float32], task: SamplingTask) -> int:
    """From one row, on this thread."""
    sampler: Sampler | None = getattr(_own, "sampler", None)
    if sampler is None or sampler.width < len(logits):
        sampler = Sampler(Program(), len(logits), 1, 1)
        routines.load(sampler.call.routines())
        sampler.call.bind()
        _own.sampler = sampler
    logits = np.ascontiguousarray(logits, np.float32)
    sampler.set_tasks(logits[None], [task])
    sampler.call(0, 0)
    return sampler.sampled_tokens()[0]


# TRANSITIONAL: begin
Order = SamplingTask
# TRANSITIONAL: end
