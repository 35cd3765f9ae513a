"""Runs steps on the CPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trtkit.errors import TrtkitError
from trtkit.kernels.cpu import CpuDecoder, Precision
from trtkit.kernels.cpu.recurrent.state_memory import StateSlots, slot_bytes, tentative_bytes
from trtkit.kernels.cpu.sampler import SamplingTask
from trtkit.kernels.cpu.sampling import NOT_FINITE
from trtkit.memory import available_memory
from trtkit.model.cache_spec import CacheGroup, groups_by_window
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.kv_plan import note_departures
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.lora import Lora
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, total_bytes
from trtkit.runtime.kv_cache.config import SAVED_PER_REQUEST, PoolConfig, StatePoolConfig
from trtkit.runtime.sampling import is_plain, reduce_logits
from trtkit.runtime.step import Chunk, StepOutput, pack, rows_by_reduction

# A longer step is no faster a token on a CPU, and makes the requests that are decoding wait.
MAX_STEP_TOKENS = 512
_BUSY_ROWS = 16  # for each matrix that is read: from here on, a step's time goes to arithmetic
_MAX_IDLE_BYTES = 512 * 2**20  # kept for prefix reuse alone
_IDLE_STATES = (16, 256)  # the fewest and the most saved states that are kept, whatever their size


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
        loras: Sequence[Lora] = (),
    ) -> None:
        precision = Precision(spec, weights, kv_format)
        whole = _whole_pool(spec, precision.block_bytes(), total_bytes(weights), limits, kv_cache_tokens)
        pools = _divided(whole, spec, limits, precision)
        self.pools = list(pools.values())
        slots = StateSlots(whole.states.num_running, whole.states.num_saved) if whole.states else None
        blocks = {group: pool.num_blocks for group, pool in pools.items()}
        self._decoder = CpuDecoder(
            spec, weights, limits, blocks, threads, precision=precision, state_slots=slots, loras=loras
        )
        self._has_loras = bool(loras)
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
        batch = pack(chunks)
        if self._has_loras:
            batch = replace(batch, lora_ids=[chunk.owner.lora_id if chunk.owner else 0 for chunk in chunks])
        logits = self._decoder.run(batch, tasks)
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
    pools = {longest: replace(whole, window=longest.window)}
    pools |= {group: replace(whole, window=group.window, states=None) for group in others}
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


def _whole_pool(spec: ModelSpec, size: int, held: int, limits: Limits, tokens: int | None) -> PoolConfig:
    """Memory is touched only when used, so a generous pool costs nothing until the traffic needs it.

    `size` is a block's, and `held` is what the weights take.
    """
    available = available_memory()
    budget = max(available_memory(held=held) // 2, available // 8)
    blocks = limits.usable_blocks if tokens is None else min(limits.usable_blocks, -(-tokens // BLOCK_SIZE))
    states, state_bytes = None, 0
    if any(spec.states):
        # They get half of the memory, and whatever the blocks cannot use of the other half.
        states = _state_pool(spec, limits, budget - min(blocks * size, budget // 2))
        state_bytes = (states.num_running + states.num_saved) * slot_bytes(spec)
        state_bytes += states.num_running * tentative_bytes(spec)
    if not size:
        return PoolConfig(blocks, states=states)
    if tokens is None:
        blocks = min(blocks, max(1, (budget - state_bytes) // size))
    elif (needed := blocks * size + state_bytes) > available:
        raise TrtkitError(
            f"A KV cache of {tokens:,} tokens needs {needed / 1e6:,.0f} MB, and {available / 1e6:,.0f} MB of "
            "memory is available. Lower --kv-cache-tokens."
        )
    return PoolConfig(blocks, 0, _MAX_IDLE_BYTES // size, states=states)


def _state_pool(spec: ModelSpec, limits: Limits, budget: int) -> StatePoolConfig:
    """If memory is short, fewer requests run at once, so that each can still save a state."""
    size, tentative = slot_bytes(spec), tentative_bytes(spec)
    running = min(limits.max_batch_size, max(1, budget // (2 * size + tentative)))
    fewest, most = _IDLE_STATES
    idle = min(max(fewest, _MAX_IDLE_BYTES // size), most)
    fitting = max(0, budget - running * (size + tentative)) // size
    return StatePoolConfig(running, min(idle + SAVED_PER_REQUEST * running, fitting), idle)
