"""The pages of the KV cache: who holds each one, and which prefix it can be reused for."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import count

from trtkit.model.limits import BLOCK_SIZE

EMPTY_PREFIX = 0

# The number of the prefix before a block, and the block's tokens. The dictionary hashes this chain and confirms a hit
# against the tokens, so a collision can never hand a request someone else's keys.
_Key = tuple[int, tuple[int, ...]]


class BlockAllocator:
    """Counts references to blocks, and keeps full blocks that nobody holds until their memory is wanted.

    With `max_idle_blocks`, memory that was never touched is taken only while no more than that many are kept.
    """

    def __init__(self, num_blocks: int, max_idle_blocks: int | None = None) -> None:
        self.num_blocks = num_blocks
        self._max_idle = num_blocks if max_idle_blocks is None else max_idle_blocks
        self._references: list[int] = []  # of the blocks touched so far
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cached: dict[_Key, tuple[int, int]] = {}  # the block, and the number of the prefix that it ends
        self._keys: dict[int, _Key] = {}
        self._prefix_numbers = count(EMPTY_PREFIX + 1)

    @property
    def free_blocks(self) -> int:
        return self.num_blocks - len(self._references) + len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif len(self._references) < self.num_blocks and len(self._idle) <= self._max_idle:
            block = len(self._references)
            self._references.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._cached[self._keys.pop(block)]
        self._references[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._references[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix is evicted from its end and what is left stays reachable.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, prefix: int, tokens: Sequence[int]) -> int:
        """Offers a full block that follows `prefix` for reuse, and returns the number of the longer prefix."""
        key = (prefix, tuple(tokens))
        if key not in self._cached:
            self._cached[key] = (block, next(self._prefix_numbers))
            self._keys[block] = key
        return self._cached[key][1]

    def match(self, tokens: Sequence[int], length: int) -> tuple[list[int], int]:
        """The cached blocks that the first `length` tokens begin with, and the number of that prefix."""
        blocks, prefix = [], EMPTY_PREFIX
        for start in range(0, length - BLOCK_SIZE + 1, BLOCK_SIZE):
            found = self._cached.get((prefix, tuple(tokens[start : start + BLOCK_SIZE])))
            if found is None:
                break
            block, prefix = found
            blocks.append(block)
        return blocks, prefix

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)
