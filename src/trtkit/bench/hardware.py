"""What `bench` reads from a device: its name, its bandwidth and how much of its memory is in use."""

from __future__ import annotations

import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from trtkit.bench.bandwidth import cpu_read_bandwidth, gpu_copy_bandwidth

_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Hardware:
    name: str
    bandwidth: Callable[[], float]
    memory_in_use: Callable[[], int]

    @classmethod
    def of(cls, device: str, threads: int | None) -> Hardware:
        if device == "cuda":
            import torch

            return cls(torch.cuda.get_device_name(), gpu_copy_bandwidth, _gpu_memory_in_use)

        import psutil

        from trtkit.kernels.cpu import default_threads

        threads, process = threads or default_threads(), psutil.Process()
        name = f"{platform.machine()} CPU, {threads} {'threads' if threads > 1 else 'thread'}"
        return cls(name, partial(cpu_read_bandwidth, threads), lambda: process.memory_info().rss)

    @contextmanager
    def memory_samples(self) -> Iterator[list[int]]:
        """The system's own high-water mark will not do, as it includes the building of the engine."""
        samples: list[int] = []
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                samples.append(self.memory_in_use())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield samples
        finally:
            done.set()
            watcher.join()
        samples.append(self.memory_in_use())


def _gpu_memory_in_use() -> int:
    """By the driver's count, since TensorRT and TensorRT-LLM allocate outside torch and in other processes."""
    import torch

    free, total = torch.cuda.mem_get_info()
    return int(total - free)
