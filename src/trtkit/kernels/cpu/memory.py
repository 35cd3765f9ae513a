"""Memory for kernels."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trtkit.errors import TrtkitError


def rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def reserve(count: int, dtype: DTypeLike = np.float32, huge_pages: bool = False) -> NDArray[Any]:
    """Zeros on a page boundary, which take memory only as they are touched."""
    size = max(count, 1) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise TrtkitError(
            f"Cannot reserve {size / 2**30:.1f} GiB of memory. Use a smaller KV cache or a smaller max_num_tokens."
        ) from error
    if huge_pages:
        with suppress(AttributeError, OSError):  # only some builds of Linux have them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype)
