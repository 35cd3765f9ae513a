"""What an executor tells the scheduler about each pool of its KV cache."""

from __future__ import annotations

from dataclasses import dataclass

from trtkit.model.limits import BLOCK_SIZE

SAVED_PER_REQUEST = 2  # states: one for its prompt, and one for its reply so far


@dataclass(frozen=True)
class StatePoolConfig:
    """The slots for the states of recurrent layers. Those of running requests come first, and are their own `slot`."""

    num_running: int
    num_saved: int  # for prefix reuse
    max_idle: int  # untouched memory is taken for so many saved states, and `SAVED_PER_REQUEST` for each request


@dataclass(frozen=True)
class PoolConfig:
    """The KV blocks of one cache group."""

    num_blocks: int
    window: int = 0  # the positions that its layers read for a token, its own included; 0 for all
    max_idle_blocks: int | None = None  # kept for prefix reuse alone, while untouched memory is left
    can_rewind: bool = True  # without it, a request neither resumes from a cached block nor takes draft tokens
    shares_blocks: bool = True  # without it, a request that resumes from cached blocks holds copies of them
    states: StatePoolConfig | None = None  # in the first pool of a model with recurrent layers

    def first_block(self, position: int) -> int:
        """The first entry of a table that the token at `position` reads."""
        return max(0, position + 1 - self.window) // BLOCK_SIZE if self.window else 0

    def blocks_to_hold(self, length: int) -> int:
        """The fewest with which a request can reach `length`."""
        blocks = -(-length // BLOCK_SIZE)
        return min(blocks, -(-(self.window - 1) // BLOCK_SIZE) + 1) if self.window else blocks

    def longest(self, limit: int) -> int:
        return limit if self.blocks_to_hold(limit) <= self.num_blocks else self.num_blocks * BLOCK_SIZE
