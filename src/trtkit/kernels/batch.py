"""The tokens of one step, packed end to end without padding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Paging(NamedTuple):
    """Where a step's requests lie in the pool of one cache group."""

    cache_slots: NDArray[np.int32]  # [tokens]: block * BLOCK_SIZE + offset, where each token's keys and values go
    block_tables: NDArray[np.int32]  # [requests, blocks of the longest]


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    query_starts: NDArray[np.int32]  # [requests + 1]: request r owns rows query_starts[r] to query_starts[r + 1]
    lengths: NDArray[np.int32]  # [requests]: tokens in the cache once this step's are written
    logit_rows: NDArray[np.int32]  # the rows whose logits are wanted, ascending; may be empty
    paging: tuple[Paging, ...]  # for each of the executor's cache groups

    @property
    def cache_slots(self) -> NDArray[np.int32]:
        """For an executor with one cache group."""
        (only,) = self.paging
        return only.cache_slots

    @property
    def block_tables(self) -> NDArray[np.int32]:
        (only,) = self.paging
        return only.block_tables
