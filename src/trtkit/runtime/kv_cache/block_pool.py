"""One pool of KV pages: who holds each one, and which prefix it can be reused for."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import TypeAlias

Prefix: TypeAlias = bytes  # names all the tokens up to the end of a block

# A long prompt passes many blocks through its window, which must not push out what other requests left.
_MAX_PASSED = 128


def empty_prefix(cache_salt: str | None) -> Prefix:
    """Its 33 bytes are no multiple of a token's 8, so no salt can stand for another's first blocks."""
    return b"\0" + sha256((cache_salt or "").encode(errors="surrogatepass")).digest()


def longer_prefix(prefix: Prefix, tokens: Sequence[int]) -> Prefix:
    """A cryptographic digest, so no prompt can be made to collide with another and get its keys."""
    return sha256(prefix + array("q", tokens).tobytes()).digest()


class BlockAllocator:
    """Counts references to blocks, and keeps full blocks that nobody holds until their memory is wanted.

    With `max_idle_blocks`, memory that was never touched is taken only while no more than that many are kept.
    """

    def __init__(self, num_blocks: int, max_idle_blocks: int | None = None) -> None:
        self.num_blocks = num_blocks
        self.cached: dict[Prefix, int] = {}  # the block that each prefix ends with
        self._max_idle = num_blocks if max_idle_blocks is None else max_idle_blocks
        self._references: list[int] = []  # of the blocks touched so far
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._passed: OrderedDict[int, None] = OrderedDict()  # the same, of those that left a window unshared
        self._reused: set[int] = set()
        self._prefixes: dict[int, Prefix] = {}

    @property
    def free_blocks(self) -> int:
        return self.num_blocks - len(self._references) + len(self._blank) + len(self._idle) + len(self._passed)

    def allocate(self) -> int:
        keeps_more = len(self._passed) <= _MAX_PASSED and len(self._idle) + len(self._passed) <= self._max_idle
        if self._blank:
            block = self._blank.pop()
        elif keeps_more and len(self._references) < self.num_blocks:
            block = len(self._references)
            self._references.append(0)
        else:
            block, _ = (self._passed or self._idle).popitem(last=False)
            del self.cached[self._prefixes.pop(block)]
            self._reused.discard(block)
        self._references[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._passed.pop(block, None)
            self._reused.add(block)
            self._references[block] += 1

    def release(self, blocks: Sequence[int], passed: bool = False) -> None:
        """`passed` says that the blocks have left their holder's window."""
        # Last first, so that a prefix is evicted from its end and what is left stays of use.
        for block in blocks if passed else reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block not in self._prefixes:
                self._blank.append(block)
            else:
                (self._passed if passed and block not in self._reused else self._idle)[block] = None

    def publish(self, block: int, prefix: Prefix) -> None:
        """Offers a full block for reuse."""
        if self.cached.setdefault(prefix, block) == block:
            self._prefixes[block] = prefix

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(not self._references[block] for block in blocks)
