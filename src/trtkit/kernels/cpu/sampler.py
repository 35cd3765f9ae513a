"""Calls the kernel that draws a token, with scratch memory for each thread."""

from __future__ import annotations

import threading

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu import routines
from trtkit.kernels.cpu.layout import reserve
from trtkit.kernels.cpu.pool import Call

RUN = 512  # weights that are summed together
UNIFORM_STEPS = 2**53


class _Sampler(threading.local):
    capacity = 0

    def prepare(self, count: int) -> None:
        """Compiles or loads the kernel, which `draw` would otherwise do in the middle of a step."""
        self._settings, self._exchange = np.zeros(4, np.float32), np.zeros(1, np.int64)
        self._call = Call(
            "drawing.draw", logits=self._settings, settings=self._settings, exchange=self._exchange,
            weights=reserve(count + RUN), spare=reserve(count + RUN),
        )  # fmt: skip
        routines.load(self._call.routines())
        self._call.bind()
        self.capacity = count

    def draw(
        self, logits: NDArray[np.float32], peak: float, temperature: float, top_p: float, min_p: float, uniform: float
    ) -> int:
        """`peak` is the largest of `logits`, and finite."""
        if len(logits) > self.capacity:
            self.prepare(len(logits))
        logits = np.ascontiguousarray(logits, np.float32)
        self._settings[:] = peak, 1 / temperature, top_p, min_p
        self._exchange[0], self._call.words[0] = int(uniform * UNIFORM_STEPS), logits.ctypes.data
        self._call(len(logits), 0)
        return int(self._exchange[0])


sampler = _Sampler()
