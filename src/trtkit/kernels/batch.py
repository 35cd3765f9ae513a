"""The tokens of one step, packed end to end without padding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    cache_slots: NDArray[np.int32]  # [tokens]: block * BLOCK_SIZE + offset, where each token's keys and values go
    query_starts: NDArray[np.int32]  # [requests + 1]: request r owns rows query_starts[r] to query_starts[r + 1]
    lengths: NDArray[np.int32]  # [requests]: tokens in the cache once this step's are written
    block_tables: NDArray[np.int32]  # [requests, blocks of the longest]
    logit_rows: NDArray[np.int32]  # the rows whose logits are wanted, ascending; may be empty
    # Where the layers with a window have a pool of their own, these are their `cache_slots` and `block_tables`.
    window_slots: NDArray[np.int32] | None = None
    window_tables: NDArray[np.int32] | None = None
