"""The memory bandwidth that this machine really has, in bytes a second, which bounds the speed of decoding."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

_BYTES = 2**30  # far more than any cache holds
_STREAMS = 4  # for each thread: one alone, as in NumPy's reductions, leaves a sixth of the bandwidth unused
_LINE = 8  # words


def cpu_read_bandwidth(threads: int) -> float:
    # An odd number of lines in each stream, so that the streams do not compete for the same sets of a cache.
    lines = _BYTES // (threads * _STREAMS * _LINE * 8) | 1
    pieces, read = np.ones((threads, _STREAMS, lines * _LINE), np.uint64), _reader()
    with ThreadPoolExecutor(threads) as pool:
        return pieces.nbytes / _best_time(lambda: list(pool.map(read, pieces)))


@cache
def _reader() -> Any:
    import numba

    @numba.njit("uint64(uint64[:, ::1])", nogil=True)
    def read(streams: Any) -> Any:
        seen = np.uint64(0)
        for word in range(streams.shape[1]):
            for stream in range(_STREAMS):
                seen |= streams[stream, word]
        return seen

    return read


def gpu_copy_bandwidth() -> float:
    """Counts the bytes read and the bytes written."""
    import torch

    bandwidth = _gpu_copy_bandwidth()
    torch.cuda.empty_cache()  # an engine sizes its KV cache by the memory that is free
    return bandwidth


def _gpu_copy_bandwidth() -> float:
    import torch

    source = torch.rand(_BYTES // 4, device="cuda")
    target, copies = torch.empty_like(source), 16

    def copy() -> None:
        for _ in range(copies):
            target.copy_(source)
        torch.cuda.synchronize()

    return 2 * copies * _BYTES / _best_time(copy)


def _best_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
