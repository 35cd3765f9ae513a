"""The tokens of one step, packed end to end without padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TENTATIVE_TOKENS = 16  # of a request; see `StateStep`


class Paging(NamedTuple):
    """Where a step's requests lie in the pool of one cache group."""

    cache_slots: NDArray[np.int32]  # [tokens]: block * BLOCK_SIZE + offset, where each token's keys and values go
    block_tables: NDArray[np.int32]  # [requests, blocks of the longest]


class StateStep(NamedTuple):
    """What one request's tokens do to the states of recurrent layers. A slot holds a state for every such layer.

    A state cannot be wound back. So it is stored only up to the last token that is final, and for the tentative tokens
    after that, such as draft tokens, the layers' inputs are kept instead. A later step replays those that still stand.
    """

    slot: int  # the request's own, which also keeps those inputs
    source: int  # the slot to start from
    position: int  # of the state there; 0 is an empty one. Tokens from here to the step's first are replayed
    stores: Sequence[tuple[int, int]]  # ascending positions after that one, each with a slot for the state there

    @property
    def settled(self) -> int:
        """The position of the first tentative token."""
        return self.stores[-1][0] if self.stores else self.position


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    query_starts: NDArray[np.int32]  # [requests + 1]: request r owns rows query_starts[r] to query_starts[r + 1]
    lengths: NDArray[np.int32]  # [requests]: tokens in the cache once this step's are written
    logit_rows: NDArray[np.int32]  # the rows whose logits are wanted, ascending; may be empty
    paging: tuple[Paging, ...]  # for each of the executor's cache groups
    states: Sequence[StateStep] = ()  # [requests], for a model with recurrent layers
    lora_ids: Sequence[int] = ()  # [requests]: each one's adapter, or 0. Empty if none has one

    @property
    def cache_slots(self) -> NDArray[np.int32]:
        """For an executor with one cache group."""
        (only,) = self.paging
        return only.cache_slots

    @property
    def block_tables(self) -> NDArray[np.int32]:
        (only,) = self.paging
        return only.block_tables
