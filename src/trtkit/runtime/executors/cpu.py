"""Runs steps on the CPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trtkit.errors import TrtkitError
from trtkit.kernels.cpu import CpuDecoder, Precision
from trtkit.kernels.cpu.sampler import SamplingTask
from trtkit.kernels.cpu.sampling import NOT_FINITE
from trtkit.memory import available_memory
from trtkit.model.cache_spec import CacheGroup, groups_by_window
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.kv_plan import note_departures
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, total_bytes
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.sampling import is_plain, reduce_logits
from trtkit.runtime.step import Chunk, StepOutput, pack, rows_by_reduction

# A longer step is no faster a token on a CPU, and makes the requests that are decoding wait.
MAX_STEP_TOKENS = 512
_BUSY_ROWS = 16  # for each matrix that is read: from here on, a step's time goes to arithmetic
_MAX_IDLE_BYTES = 512 * 2**20  # kept for prefix reuse alone


class CpuExecutor:
    overlaps = False

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Weight],
        limits: Limits,
        *,
        kv_format: KvFormat = AUTO_KV,
        kv_cache_tokens: int | None = None,
        threads: int | None = None,
    ) -> None:
        precision = Precision(spec, weights, kv_format)
        size = precision.block_bytes()
        whole = PoolConfig(_pool_size(size, weights, limits, kv_cache_tokens), 0, _MAX_IDLE_BYTES // size)
        pools = _divided(whole, spec, limits, precision)
        self.pools = list(pools.values())
        blocks = {group: pool.num_blocks for group, pool in pools.items()}
        self._decoder = CpuDecoder(spec, weights, limits, blocks, threads, precision=precision)
        self.kv_element_bytes = tuple(cache.dtype.itemsize for cache in precision.caches)  # by layer
        note_departures(kv_format, self._decoder.kv_plan)

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        sampler = self._decoder.sampler
        samples = (sampling for chunk in chunks for sampling in chunk.samples)
        # These rows are sampled at the end of the forward pass, on all its threads.
        tasks = [
            SamplingTask(row, own.params.temperature, own.params.top_p, own.params.min_p, own.uniform)
            for row, own in zip(rows_by_reduction(chunks).sampled, samples, strict=True)
            if is_plain(own)
        ]
        logits = self._decoder.run(pack(chunks), tasks)
        tokens = zip(tasks, sampler.sampled_tokens(), strict=True)
        output = reduce_logits(logits, chunks, {task.row: token for task, token in tokens if token != NOT_FINITE})
        return lambda: output

    def close(self) -> None:
        self._decoder.close()


def prompt_share(spec: ModelSpec, position: int) -> int:
    """Prompt tokens that take about as long as 64 at the start, but enough of them to keep the cores busy."""
    experts = (layer.experts for layer in spec.layer_specs)
    least = _BUSY_ROWS * max(own.count // own.top_k if own else 1 for own in experts)
    doubling = 4 * spec.hidden_size  # the position at which attention costs as much as the GEMMs
    return max(least, _BUSY_ROWS * round(4 * doubling / (doubling + position)))


def _divided(whole: PoolConfig, spec: ModelSpec, limits: Limits, precision: Precision) -> dict[CacheGroup, PoolConfig]:
    """A pool for each size of window, in the memory of `whole`."""
    longest, *others = groups_by_window(spec.caches, limits.max_seq_len)
    pools = {
        group: PoolConfig.for_group(group, spec.caches, whole.num_blocks, whole.max_idle_blocks)
        for group in (longest, *others)
    }
    longest_bytes = precision.block_bytes(longest.layers)
    for group in others:
        # If a request of the greatest length would not fit, the shorter windows give up some of their memory.
        own_bytes, blocks, first = precision.block_bytes(group.layers), whole.num_blocks, pools[longest]
        lacking = max(0, first.blocks_to_hold(limits.max_seq_len) - first.num_blocks)
        spare = min(blocks // 2, blocks - pools[group].blocks_to_hold(limits.max_seq_len))
        given = max(0, min(-(-lacking * longest_bytes // own_bytes), spare))
        pools[longest] = replace(first, num_blocks=first.num_blocks + given * own_bytes // longest_bytes)
        pools[group] = replace(pools[group], num_blocks=blocks - given)
    return pools


def _pool_size(size: int, weights: Mapping[str, Weight], limits: Limits, tokens: int | None) -> int:
    """Memory is touched only when used, so a generous pool costs nothing until the traffic needs it."""
    available = available_memory()
    if tokens is None:
        spare = available_memory(held=total_bytes(weights))
        return min(limits.usable_blocks, max(1, max(spare // 2, available // 8) // size))
    blocks = min(limits.usable_blocks, -(-tokens // BLOCK_SIZE))
    if blocks * size > available:
        raise TrtkitError(
            f"A KV cache of {tokens:,} tokens needs {blocks * size / 1e6:,.0f} MB, and {available / 1e6:,.0f} MB of "
            "memory is available. Lower --kv-cache-tokens."
        )
    return blocks
