"""Walking a matrix in runs of consecutive rows, so that memory does not grow with its size."""

from __future__ import annotations

from collections.abc import Iterator

RUN_ELEMENTS = 1 << 21  # enough that a read or write costs far more than its call
CACHED_RUN_ELEMENTS = 1 << 18  # few enough that float32 temporaries stay in a core's cache


def row_runs(height: int, width: int, *, multiple: int = 1, in_cache: bool = False) -> Iterator[range]:
    """Every run starts at a multiple of `multiple` rows. `in_cache` is for arithmetic that makes several passes."""
    elements = CACHED_RUN_ELEMENTS if in_cache else RUN_ELEMENTS
    step = max(elements // (width * multiple), 1) * multiple
    return (range(start, min(start + step, height)) for start in range(0, height, step))
