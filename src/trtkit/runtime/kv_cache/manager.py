"""The requests' block tables: one in each pool of the KV cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import ModelSpec
from trtkit.runtime.kv_cache.block_pool import BlockAllocator, Prefix, empty_prefix, longer_prefix
from trtkit.runtime.request import Request
from trtkit.runtime.step import Chunk, Draw


@dataclass(frozen=True)
class Pool:
    """The KV blocks of one cache group."""

    num_blocks: int
    window: int = 0  # the positions that its layers read for a token, its own included; 0 for all
    max_idle_blocks: int | None = None

    def first_block(self, position: int) -> int:
        """The first entry of a table that the token at `position` reads."""
        return max(0, position + 1 - self.window) // BLOCK_SIZE if self.window else 0

    def blocks_to_hold(self, length: int) -> int:
        """The fewest with which a request can reach `length`."""
        blocks = -(-length // BLOCK_SIZE)
        return min(blocks, -(-(self.window - 1) // BLOCK_SIZE) + 1) if self.window else blocks

    def longest(self, limit: int) -> int:
        return limit if self.blocks_to_hold(limit) <= self.num_blocks else self.num_blocks * BLOCK_SIZE


def common_window(spec: ModelSpec) -> int:
    """The window of a pool that all the layers share."""
    return max(spec.windows) if spec.windows and all(spec.windows) else 0


class Pages:
    """A request holds the entries of its table from the window of position `slid` on. Earlier ones are stale."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = [(pool, BlockAllocator(pool.num_blocks, pool.max_idle_blocks)) for pool in pools]
        self.slides = any(pool.window for pool in pools)

    def match(self, request: Request, length: int) -> list[Prefix]:
        """The most blocks within `length` tokens after which the cache has all that the next token reads."""
        runs, best = [0] * len(self.pools), 0  # in each pool, where the present run of cached blocks began
        for index in range(length // BLOCK_SIZE):
            prefix, usable = _prefix(request, index), True
            for number, (pool, allocator) in enumerate(self.pools):
                if prefix not in allocator.cached:
                    if not pool.window:
                        return request.prefixes[:best]
                    runs[number] = index + 1
                usable &= runs[number] <= pool.first_block((index + 1) * BLOCK_SIZE)
            if usable:
                best = index + 1
        return request.prefixes[:best]

    def fits(self, request: Request, matched: Sequence[Prefix], others: Collection[Request] = ()) -> bool:
        """Whether there are blocks for all the tokens, or a window of them, and one more for each of `others`."""
        for allocator, _, shared, missing in self._needs(request, matched):
            spare = allocator.free_blocks - allocator.count_idle(shared) - missing
            if spare < len(others) and spare < sum(other.room < other.max_length - 1 for other in others):
                return False
        return True

    def open(self, request: Request, matched: Sequence[Prefix], others: Collection[Request] = ()) -> bool:
        """Takes those blocks, if they are there."""
        if not self.fits(request, matched, others):
            return False
        request.tables, reused = [], len(matched) * BLOCK_SIZE
        for allocator, first, shared, missing in self._needs(request, matched):
            allocator.share(shared)
            request.tables.append([0] * first + shared + [allocator.allocate() for _ in range(missing)])
        request.room = min(map(len, request.tables)) * BLOCK_SIZE
        request.published, request.computed, request.slid = len(matched), reused, reused
        return True

    def extend(self, request: Request, length: int) -> int:
        """Makes room for `length` tokens, or as many as the free blocks hold, and returns that number."""
        if length > request.room:
            for (_, allocator), table in zip(self.pools, request.tables, strict=True):
                while len(table) * BLOCK_SIZE < length and allocator.free_blocks:
                    table.append(allocator.allocate())
            request.room = min(map(len, request.tables)) * BLOCK_SIZE
        return min(length, request.room)

    def publish(self, request: Request) -> None:
        """Offers the full blocks for reuse. Never called between a PENDING token and the update that replaces it."""
        for index in range(request.published, request.computed // BLOCK_SIZE):
            for (_, allocator), table in zip(self.pools, request.tables, strict=True):
                allocator.publish(table[index], _prefix(request, index))
            request.published = index + 1

    def slide(self, request: Request) -> None:
        """Frees what no later token reads. Not while a step is being made up, which may read those blocks still."""
        for (pool, allocator), table in zip(self.pools, request.tables, strict=True):
            start, end = pool.first_block(request.slid), pool.first_block(request.computed)
            if start < end:
                self.publish(request)
                allocator.release(table[start:end], passed=True)
        request.slid = request.computed

    def close(self, request: Request) -> None:
        self.publish(request)
        for (pool, allocator), table in zip(self.pools, request.tables, strict=True):
            allocator.release(table[pool.first_block(request.slid) :])
        request.tables, request.room = [], 0

    def _needs(
        self, request: Request, matched: Sequence[Prefix]
    ) -> Iterator[tuple[BlockAllocator, int, list[int], int]]:
        """In each pool: the first entry that the request reads, the cached blocks from there, and how many it lacks."""
        for pool, allocator in self.pools:
            first = pool.first_block(len(matched) * BLOCK_SIZE)
            shared = [allocator.cached[prefix] for prefix in matched[first:]]
            yield allocator, first, shared, pool.blocks_to_hold(len(request.tokens) - first * BLOCK_SIZE) - len(shared)


def chunk_of(request: Request, start: int, end: int, draw: Draw | None = None) -> Chunk:
    return Chunk(request.slot, start, request.tokens[start:end], request.tables, draw)


def _prefix(request: Request, index: int) -> Prefix:
    prefixes = request.prefixes
    if index == len(prefixes):
        tokens = request.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
        prefixes.append(longer_prefix(prefixes[-1] if index else empty_prefix(request.cache_salt), tokens))
    return prefixes[index]
