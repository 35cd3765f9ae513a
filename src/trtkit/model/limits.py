"""The sizes that an engine is built for."""

from __future__ import annotations

from dataclasses import dataclass

BLOCK_SIZE = 32  # tokens in a page of the KV cache


@dataclass(frozen=True)
class Limits:
    max_batch_size: int  # requests running at once
    max_seq_len: int  # prompt and reply together
    max_num_tokens: int  # tokens in one step

    @property
    def blocks_per_request(self) -> int:
        return -(-self.max_seq_len // BLOCK_SIZE)

    @property
    def usable_blocks(self) -> int:
        """A larger KV pool could never be filled."""
        return self.max_batch_size * self.blocks_per_request
