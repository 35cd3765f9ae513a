"""The memory bandwidth that this machine really has, in bytes a second, which bounds the speed of decoding."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_BYTES = 2**30  # far more than any cache holds


def cpu_read_bandwidth(threads: int) -> float:
    pieces = np.array_split(np.ones(_BYTES // 8, np.uint64), threads)
    with ThreadPoolExecutor(threads) as pool:
        return _BYTES / _best_time(lambda: list(pool.map(np.bitwise_or.reduce, pieces)))


def gpu_copy_bandwidth() -> float:
    """Counts the bytes read and the bytes written."""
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
