"""One pool of KV blocks: who holds each one, and which prefix it can be reused for."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import TypeAlias

BlockHash: TypeAlias = bytes  # stands for all the tokens up to the end of a block

# A long prompt passes many blocks through its window, which must not push out what other requests left.
_MAX_OUT_OF_WINDOW = 128


def root_hash(cache_salt: str | None, lora_id: int = 0) -> BlockHash:
    """Its 41 bytes are no multiple of a token's 8, so no salt or adapter can stand for another's first blocks."""
    salt = sha256((cache_salt or "").encode(errors="surrogatepass")).digest()
    return b"\0" + salt + lora_id.to_bytes(8, "little")


def hash_block_tokens(parent: BlockHash, tokens: Sequence[int]) -> BlockHash:
    """A cryptographic digest, so no prompt can be made to collide with another and get its keys."""
    return sha256(parent + array("q", tokens).tobytes()).digest()


class BlockPool:
    """Counts references to blocks, and keeps full blocks that nobody holds until their memory is wanted.

    With `max_idle_blocks`, memory that was never used is taken only while no more than that many are kept.
    """

    def __init__(self, num_blocks: int, max_idle_blocks: int | None = None) -> None:
        self.num_blocks = num_blocks
        self.cached: dict[BlockHash, int] = {}  # the block that each prefix ends with
        self._max_idle = num_blocks if max_idle_blocks is None else max_idle_blocks
        self._references: list[int] = []  # of the blocks used so far
        self._unhashed: list[int] = []  # free, with nothing in them to reuse
        self._idle: OrderedDict[int, None] = OrderedDict()  # free and cached, the least recently used first
        # Like `_idle`, but evicted first: blocks that slid out of a window and were never part of a prefix-cache hit.
        self._out_of_window: OrderedDict[int, None] = OrderedDict()
        self._reused: set[int] = set()  # have been part of a hit
        self._hashes: dict[int, BlockHash] = {}

    @property
    def free_blocks(self) -> int:
        never_used = self.num_blocks - len(self._references)
        return never_used + len(self._unhashed) + len(self._idle) + len(self._out_of_window)

    def allocate(self) -> int:
        keeps_more = (
            len(self._out_of_window) <= _MAX_OUT_OF_WINDOW
            and len(self._idle) + len(self._out_of_window) <= self._max_idle
        )
        if self._unhashed:
            block = self._unhashed.pop()
        elif keeps_more and len(self._references) < self.num_blocks:
            block = len(self._references)
            self._references.append(0)
        else:
            block, _ = (self._out_of_window or self._idle).popitem(last=False)
            del self.cached[self._hashes.pop(block)]
            self._reused.discard(block)
        self._references[block] = 1
        return block

    def touch(self, blocks: Iterable[int]) -> None:
        """Takes a reference to each block of a prefix-cache hit."""
        for block in blocks:
            self._idle.pop(block, None)
            self._out_of_window.pop(block, None)
            self._reused.add(block)
            self._references[block] += 1

    def free(self, blocks: Sequence[int], out_of_window: bool = False) -> None:
        """`out_of_window` says that the blocks have left their holder's window."""
        # Last first, so that a prefix is evicted from its end and what is left stays of use.
        for block in blocks if out_of_window else reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block not in self._hashes:
                self._unhashed.append(block)
            else:
                (self._out_of_window if out_of_window and block not in self._reused else self._idle)[block] = None

    def cache_block(self, block: int, block_hash: BlockHash) -> None:
        """Offers a full block for reuse.

        It takes the place of a copy that nobody holds, which would be evicted before the blocks that follow this one.
        """
        copy = self.cached.get(block_hash)
        if copy is not None:
            if self._references[copy]:
                return
            del (self._idle if copy in self._idle else self._out_of_window)[copy], self._hashes[copy]
            self._reused.discard(copy)
            self._unhashed.append(copy)
        self.cached[block_hash], self._hashes[block] = block, block_hash

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(not self._references[block] for block in blocks)
