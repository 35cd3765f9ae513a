"""How many threads this process can keep busy."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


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
