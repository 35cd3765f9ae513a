"""A LoRA adapter that is applied at run time, in terms of the decoder's own matrices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Factors = tuple[NDArray[np.float32], NDArray[np.float32]]  # A is [rank, inputs], and B is [rows, rank]


@dataclass(frozen=True)
class LowRankUpdate:
    """Adds `scale * B @ A` to consecutive rows of a matrix. A fused matrix, such as QKV, can have several."""

    rows: range
    rank: int
    scale: float
    read: Callable[[], Factors]  # from the adapter's files, so that only a backend's own copy stays in memory


@dataclass(frozen=True)
class Lora:
    name: str  # by which requests choose it
    updates: Mapping[str, Sequence[LowRankUpdate]]  # by the matrix's name, in the order of their rows
