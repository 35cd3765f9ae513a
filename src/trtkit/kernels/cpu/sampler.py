"""Draws tokens from rows of logits: as the last stage of a step, on all its threads, or one at a time."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.jit import routines
from trtkit.kernels.cpu.jit.threads import Call, Program
from trtkit.kernels.cpu.records import reserve

RUN = 512  # weights that are summed together
UNIFORM_STEPS = 2**53
NOT_FINITE = -1  # in place of a token


class Order(NamedTuple):
    row: int
    temperature: float  # 0 takes the first of the likeliest
    top_p: float
    min_p: float
    uniform: float  # the token is the first at which the kept probability passes this share


class Sampler:
    """Adds a stage to `program`, for up to `rows` orders on rows of up to `width` logits."""

    def __init__(self, program: Program, width: int, rows: int, threads: int) -> None:
        self.width, self._count = width, program.counter()
        self._settings, self._places = np.zeros(3 * rows, np.float32), np.zeros(3 * rows, np.int64)
        self._tokens, stride = np.zeros(rows, np.int64), (width // RUN + 2) * RUN
        self.call = Call(
            "sampling.draw", logits=self._settings, settings=self._settings, places=self._places, tokens=self._tokens,
            scratch=reserve(2 * threads * stride), stride=stride,
        )  # fmt: skip
        program.add(self.call, self._count)

    def order(self, logits: NDArray[np.float32], orders: Sequence[Order]) -> None:
        """`logits` are contiguous, and need hold nothing until the stage runs."""
        rows, width = logits.shape
        settings: list[float] = []
        places: list[int] = []
        for order in orders:
            if not 0 <= order.row < rows or width > self.width:
                raise ValueError("An order to draw lies outside the logits.")
            settings += (order.temperature, order.top_p, order.min_p)
            places += (order.row * width, width, int(order.uniform * UNIFORM_STEPS))
        self._settings[: len(settings)], self._places[: len(places)] = settings, places
        self._count[0], self.call.words[0] = len(orders), logits.ctypes.data

    def drawn(self) -> list[int]:
        tokens: list[int] = self._tokens[: self._count[0]].tolist()
        return tokens


_own = threading.local()


def draw(logits: NDArray[np.float32], order: Order) -> int:
    """From one row, on this thread."""
    sampler: Sampler | None = getattr(_own, "sampler", None)
    if sampler is None or sampler.width < len(logits):
        sampler = Sampler(Program(), len(logits), 1, 1)
        routines.load(sampler.call.routines())
        sampler.call.bind()
        _own.sampler = sampler
    logits = np.ascontiguousarray(logits, np.float32)
    sampler.order(logits[None], [order])
    sampler.call(0, 0)
    return sampler.drawn()[0]
