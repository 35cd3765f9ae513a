"""The requests' block tables: one in each pool of the KV cache."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Sequence

from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.kv_cache.block_pool import BlockHash, BlockPool
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.kv_cache.prefixes import prefix_hash
from trtkit.runtime.kv_cache.states import StateManager
from trtkit.runtime.request import Request
from trtkit.runtime.step import Chunk


class KVCacheManager:
    """A request holds the entries of its table from the window of its `window_position` on. Earlier ones are stale."""

    def __init__(self, pools: Sequence[PoolConfig]) -> None:
        self.pools = [(config, BlockPool(config.num_blocks, config.max_idle_blocks)) for config in pools]
        self.has_window = any(config.window for config in pools)
        self.can_rewind = all(config.can_rewind for config in pools)
        self.states = StateManager(pools[0].states) if pools[0].states else None

    def max_requests(self, max_batch_size: int) -> int:
        """That can run at once."""
        return min(max_batch_size, self.states.max_requests) if self.states else max_batch_size

    def find_longest_cache_hit(self, request: Request, length: int) -> list[BlockHash]:
        """The hashes of the longest cached prefix, of at most `length` tokens, from which the request can resume."""
        return self._longest_hit(request, length, self.states.saved.slots if self.states else None)

    def can_allocate(self, request: Request, hit: Sequence[BlockHash], others: Collection[Request] = ()) -> bool:
        """Whether there are blocks for all the tokens, or a window of them, and one more for each of `others`."""
        for block_pool, _, shared, missing in self._needs(request, hit):
            spare = block_pool.free_blocks - block_pool.count_idle(shared) - missing
            # The first test only saves counting the requests that can still grow.
            if spare < len(others) and spare < sum(other.allocated < other.max_length - 1 for other in others):
                return False
        return True

    def allocate(self, request: Request, hit: Sequence[BlockHash], others: Collection[Request] = ()) -> bool:
        """Gives a request that starts its block tables, beginning with the prefix-cache `hit`, if it `can_allocate`."""
        if not self.can_allocate(request, hit, others):
            return False
        # Found before any block is evicted.
        seen_before = len(self._longest_hit(request, len(request.tokens) - 1, None)) * BLOCK_SIZE if self.states else 0
        request.tables, reused = [], len(hit) * BLOCK_SIZE
        for block_pool, first, shared, missing in self._needs(request, hit):
            block_pool.touch(shared)
            request.tables.append([0] * first + shared + [block_pool.allocate() for _ in range(missing)])
        request.allocated = min(map(len, request.tables)) * BLOCK_SIZE
        request.cached_blocks, request.computed, request.window_position = len(hit), reused, reused
        if self.states:
            self.states.start(request)
            self.states.save_at(request, seen_before)
        return True

    def allocate_slots(self, request: Request, length: int) -> int:
        """Allocates KV slots for `length` tokens, or as many as the free blocks hold, and returns that number."""
        if length > request.allocated:
            for (_, block_pool), table in zip(self.pools, request.tables, strict=True):
                while len(table) * BLOCK_SIZE < length and block_pool.free_blocks:
                    table.append(block_pool.allocate())
            request.allocated = min(map(len, request.tables)) * BLOCK_SIZE
        return min(length, request.allocated)

    def cache_full_blocks(self, request: Request) -> None:
        """Offers the full blocks for reuse. Never called between a PENDING token and the update that replaces it."""
        if not self.can_rewind:
            return
        for index in range(request.cached_blocks, request.computed // BLOCK_SIZE):
            for (_, block_pool), table in zip(self.pools, request.tables, strict=True):
                block_pool.cache_block(table[index], prefix_hash(request, index))
            request.cached_blocks = index + 1

    def free_out_of_window(self, request: Request) -> None:
        """Frees what no later token reads. Not while a step is being made up, which may read those blocks still."""
        for (config, block_pool), table in zip(self.pools, request.tables, strict=True):
            start, end = config.first_block(request.window_position), config.first_block(request.computed)
            if start < end:
                self.cache_full_blocks(request)
                block_pool.free(table[start:end], out_of_window=True)
        request.window_position = request.computed

    def free(self, request: Request) -> None:
        self.cache_full_blocks(request)
        for (config, block_pool), table in zip(self.pools, request.tables, strict=True):
            block_pool.free(table[config.first_block(request.window_position) :])
        request.tables, request.allocated = [], 0
        if self.states:
            self.states.free(request)

    def _longest_hit(self, request: Request, length: int, ends: Container[BlockHash] | None) -> list[BlockHash]:
        """It ends in one of `ends`, if given. A pool with a window needs only the blocks in the window of that end."""
        run_starts = [0] * len(self.pools)  # in each pool, where the present run of cached blocks began
        best = 0
        for index in range(length // BLOCK_SIZE if self.can_rewind else 0):
            block_hash, usable = prefix_hash(request, index), True
            for number, (config, block_pool) in enumerate(self.pools):
                if block_hash not in block_pool.cached:
                    if not config.window:
                        return request.block_hashes[:best]
                    run_starts[number] = index + 1
                usable &= run_starts[number] <= config.first_block((index + 1) * BLOCK_SIZE)
            if usable and (ends is None or block_hash in ends):
                best = index + 1
        return request.block_hashes[:best]

    def _needs(self, request: Request, hit: Sequence[BlockHash]) -> Iterator[tuple[BlockPool, int, list[int], int]]:
        """In each pool: the first entry that the request reads, the cached blocks from there, and how many it lacks."""
        for config, block_pool in self.pools:
            first = config.first_block(len(hit) * BLOCK_SIZE)
            shared = [block_pool.cached[block_hash] for block_hash in hit[first:]] if config.shares_blocks else []
            needed = config.blocks_to_hold(len(request.tokens) - first * BLOCK_SIZE)
            yield block_pool, first, shared, needed - len(shared)


def chunk_of(request: Request, start: int, end: int) -> Chunk:
    return Chunk(request.slot, start, request.tokens[start:end], request.tables, owner=request)
