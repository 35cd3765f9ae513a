"""The requests' block tables: one in each config of the KV cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import ModelSpec
from trtkit.runtime.kv_cache.block_pool import BlockHash, BlockPool, hash_block_tokens, root_hash
from trtkit.runtime.request import Request
from trtkit.runtime.step import Chunk, SamplingMetadata


@dataclass(frozen=True)
class PoolConfig:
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
    """The window of a config that all the layers share."""
    return max(spec.windows) if spec.windows and all(spec.windows) else 0


class KVCacheManager:
    """A request holds the entries of its table from the window of position `slid` on. Earlier ones are stale."""

    def __init__(self, pools: Sequence[PoolConfig]) -> None:
        self.pools = [(config, BlockPool(config.num_blocks, config.max_idle_blocks)) for config in pools]
        self.has_window = any(config.window for config in pools)

    def find_longest_cache_hit(self, request: Request, length: int) -> list[BlockHash]:
        """The most blocks within `length` tokens after which the cache has all that the next token reads."""
        runs, best = [0] * len(self.pools), 0  # in each config, where the present run of cached blocks began
        for index in range(length // BLOCK_SIZE):
            block_hash, usable = _block_hash(request, index), True
            for number, (config, block_pool) in enumerate(self.pools):
                if block_hash not in block_pool.cached:
                    if not config.window:
                        return request.block_hashes[:best]
                    runs[number] = index + 1
                usable &= runs[number] <= config.first_block((index + 1) * BLOCK_SIZE)
            if usable:
                best = index + 1
        return request.block_hashes[:best]

    def can_allocate(self, request: Request, matched: Sequence[BlockHash], others: Collection[Request] = ()) -> bool:
        """Whether there are blocks for all the tokens, or a window of them, and one more for each of `others`."""
        for block_pool, _, shared, missing in self._needs(request, matched):
            spare = block_pool.free_blocks - block_pool.count_idle(shared) - missing
            if spare < len(others) and spare < sum(other.allocated < other.max_length - 1 for other in others):
                return False
        return True

    def allocate(self, request: Request, matched: Sequence[BlockHash], others: Collection[Request] = ()) -> bool:
        """Takes those blocks, if they are there."""
        if not self.can_allocate(request, matched, others):
            return False
        request.tables, reused = [], len(matched) * BLOCK_SIZE
        for block_pool, first, shared, missing in self._needs(request, matched):
            block_pool.touch(shared)
            request.tables.append([0] * first + shared + [block_pool.allocate() for _ in range(missing)])
        request.allocated = min(map(len, request.tables)) * BLOCK_SIZE
        request.cached_blocks, request.computed, request.window_position = len(matched), reused, reused
        return True

    def allocate_slots(self, request: Request, length: int) -> int:
        """Makes room for `length` tokens, or as many as the free blocks hold, and returns that number."""
        if length > request.allocated:
            for (_, block_pool), table in zip(self.pools, request.tables, strict=True):
                while len(table) * BLOCK_SIZE < length and block_pool.free_blocks:
                    table.append(block_pool.allocate())
            request.allocated = min(map(len, request.tables)) * BLOCK_SIZE
        return min(length, request.allocated)

    def cache_full_blocks(self, request: Request) -> None:
        """Offers the full blocks for reuse. Never called between a PENDING token and the update that replaces it."""
        for index in range(request.cached_blocks, request.computed // BLOCK_SIZE):
            for (_, block_pool), table in zip(self.pools, request.tables, strict=True):
                block_pool.cache_block(table[index], _block_hash(request, index))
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

    def _needs(self, request: Request, matched: Sequence[BlockHash]) -> Iterator[tuple[BlockPool, int, list[int], int]]:
        """In each config: the first entry that the request reads, the cached blocks from there, and how many it lacks."""
        for config, block_pool in self.pools:
            first = config.first_block(len(matched) * BLOCK_SIZE)
            shared = [block_pool.cached[block_hash] for block_hash in matched[first:]]
            yield (
                block_pool,
                first,
                shared,
                config.blocks_to_hold(len(request.tokens) - first * BLOCK_SIZE) - len(shared),
            )


def chunk_of(request: Request, start: int, end: int, sampling: SamplingMetadata | None = None) -> Chunk:
    return Chunk(request.slot, start, request.tokens[start:end], request.tables, sampling)


def _block_hash(request: Request, index: int) -> BlockHash:
    hashes = request.block_hashes
    if index == len(hashes):
        tokens = request.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
        hashes.append(hash_block_tokens(hashes[-1] if index else root_hash(request.cache_salt), tokens))
    return hashes[index]
