"""Runs steps on transformers' model. The scheduler's blocks only count tokens: each request has a cache of its own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from trtkit.errors import TrtkitError
from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.executors.torch_reduction import reduce_tensor
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.request import NO_SLOT
from trtkit.runtime.step import Chunk, ChunkOwner, StepOutput
from trtkit.runtime.transformers import batching
from trtkit.runtime.transformers.batching import CacheAbilities, State, Work
from trtkit.runtime.transformers.model_calls import ModelCalls


@dataclass(eq=False)
class _Cached:
    """It may outlive its request, for others with the same prefix."""

    owner: weakref.ref[ChunkOwner]
    cache_salt: str | None
    state: State = field(default_factory=State)
    tokens: list[int] = field(default_factory=list)  # those in `state`

    @property
    def is_idle(self) -> bool:
        owner = self.owner()
        return owner is None or owner.slot == NO_SLOT


class TransformersExecutor:
    overlaps = False

    def __init__(
        self, calls: ModelCalls, abilities: CacheAbilities, pool: PoolConfig, max_tokens: int, threads: int
    ) -> None:
        self.pools, self.abilities = [pool], abilities
        self._calls, self._max_tokens, self._threads = calls, max_tokens, threads
        self._cached: dict[int, _Cached] = {}  # by the id of the owner
        self._idle: list[_Cached] = []  # the oldest first

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        try:
            with running_torch(self._threads):
                output = reduce_tensor(self._logits(chunks), chunks)
        except BaseException:
            self._cached, self._idle = {}, []  # some layers of a cache may have the step's tokens, and others not
            raise
        return lambda: output

    def close(self) -> None:
        if hasattr(self, "_calls"):
            del self._calls
            self._cached, self._idle = {}, []
            torch.cuda.empty_cache()

    def _logits(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        """The rows that the chunks ask for."""
        self._retire()
        planned = [(cached, work) for chunk in chunks if (work := self._plan(chunk, cached := self._cached_for(chunk)))]
        logits = batching.run(self._calls, self.abilities, [work for _, work in planned], self._max_tokens)
        for cached, work in planned:
            cached.tokens[work.start :] = work.tokens
        return logits[0] if len(logits) == 1 else torch.cat(logits or [torch.empty(0, 0)])

    def _cached_for(self, chunk: Chunk) -> _Cached:
        assert chunk.owner
        if id(chunk.owner) not in self._cached:
            self._cached[id(chunk.owner)] = _Cached(weakref.ref(chunk.owner), chunk.owner.cache_salt)
        return self._cached[id(chunk.owner)]

    def _plan(self, chunk: Chunk, cached: _Cached) -> Work | None:
        """None where a prompt must go whole, and its end is yet to come."""
        assert chunk.owner
        state, start, wanted = cached.state, chunk.start, chunk.num_logit_rows
        if self.abilities.rewinds and state.length < start:
            self._copy_prefix(chunk, cached)
        follows = start in (0, state.length) or (self.abilities.rewinds and start < state.length)
        follows &= not 0 < start < self.abilities.least_cached
        if follows and (self.abilities.chunks or (start and len(chunk.tokens) == 1)):
            return Work(state, start, chunk.tokens, wanted)
        return Work(state, 0, chunk.owner.tokens[:start] + chunk.tokens, wanted) if wanted else None

    def _copy_prefix(self, chunk: Chunk, cached: _Cached) -> None:
        """After a prefix-cache hit. What no cache has any longer is computed again, a step's worth at a time."""
        assert chunk.owner
        prefix = chunk.owner.tokens[: chunk.start]
        others = (x for x in (*self._cached.values(), *self._idle) if x.cache_salt == cached.cache_salt)
        length, source = max(((_shared(x.tokens, prefix), x) for x in others), key=lambda pair: pair[0])
        if length > cached.state.length:
            batching.copy_prefix(source.state, length, cached.state)
            if source in self._idle and len(source.tokens) < length + BLOCK_SIZE:  # as a chat's earlier turn is
                self._idle.remove(source)
        for start in range(cached.state.length, chunk.start, self._max_tokens):
            work = Work(cached.state, start, prefix[start : start + self._max_tokens], 0)
            batching.run(self._calls, self.abilities, [work], self._max_tokens)
        cached.tokens = prefix

    def _retire(self) -> None:
        """Sets aside the caches of requests that have ended or were preempted."""
        ended = [self._cached.pop(key) for key, cached in list(self._cached.items()) if cached.is_idle]
        if ended:
            self._idle += ended
            self._evict()
            batching.separate(cached.state for cached in ended)

    def _evict(self) -> None:
        pool, kept = self.pools[0], 0
        room = (pool.max_idle_blocks or 0) * BLOCK_SIZE
        for index in reversed(range(len(self._idle))):
            kept += max(len(self._idle[index].tokens), BLOCK_SIZE)
            if kept > room:
                for cached in self._idle[: index + 1]:
                    cached.state.clear()
                del self._idle[: index + 1]
                return


def _shared(tokens: list[int], prefix: list[int]) -> int:
    """The length of the whole blocks with which both begin."""
    length = 0
    while length < len(prefix) and tokens[length : length + BLOCK_SIZE] == prefix[length : length + BLOCK_SIZE]:
        length += BLOCK_SIZE
    return min(length, len(prefix))


@contextmanager
def running_torch(threads: int) -> Iterator[None]:
    """The number of threads is the whole program's, so it is put back."""
    before = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise TrtkitError("The GPU is out of memory. Lower --kv-cache-tokens, or the engine's limits.") from error
    finally:
        if before != threads:
            torch.set_num_threads(before)
