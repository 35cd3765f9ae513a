"""The host's memory: how much there is, and buffers that no other process can change."""

from __future__ import annotations

import mmap
import os
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from trtkit.errors import TrtkitError
from trtkit.home import home

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_LARGEST_SHARE = 0.85  # of the available memory; the KV cache and the activations need the rest


def available_memory(held: int = 0) -> int:
    """In bytes, within a container's limit. `held` is what this process has already taken of that."""
    import psutil

    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.exists()]
    return min([int(psutil.virtual_memory().available), *(int(limit) - held for limit in limits if limit.isdigit())])


def private_buffer(size: int) -> mmap.mmap:
    """In memory or, if it is too large for that, in a file without a name, which is paged in as it is used."""
    if size > _LARGEST_SHARE * available_memory():
        return _unnamed_file(size)
    buffer = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, which fill several times faster
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def _unnamed_file(size: int) -> mmap.mmap:
    home().mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(home()).free):
        raise TrtkitError(
            f"The weights take {size / 1e6:,.0f} MB, which is more than fits in memory, or in the {free / 1e6:,.0f} MB "
            f"that are free in {home()}. Use --layers all for smaller weights, or set TRTKIT_HOME to a larger disk."
        )
    with TemporaryFile(dir=home()) as file:
        os.truncate(file.fileno(), size)
        return mmap.mmap(file.fileno(), size)
