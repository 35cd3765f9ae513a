"""Runs steps on the CPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trtkit.errors import TrtkitError
from trtkit.kernels.cpu import CpuDecoder, Precision
from trtkit.kernels.cpu.sampler import NOT_FINITE, Order
from trtkit.memory import available_memory
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.kv_plan import note_departures
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, total_bytes
from trtkit.runtime.kv_cache.manager import Pool, common_window
from trtkit.runtime.sampling import draw_step, is_plain, logit_rows
from trtkit.runtime.step import Chunk, StepOutput, pack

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
        whole = Pool(_pool_size(size, weights, limits, kv_cache_tokens), common_window(spec), _MAX_IDLE_BYTES // size)
        self.pools = _divided(whole, spec, limits, precision)
        self.num_blocks = self.pools[0].num_blocks
        window_blocks = sum(pool.num_blocks for pool in self.pools[1:])
        self._decoder = CpuDecoder(
            spec, weights, limits, self.num_blocks, threads, window_blocks=window_blocks, precision=precision
        )
        note_departures(kv_format, self._decoder.kv_plan)

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        orders = [
            Order(row, draw.params.temperature, draw.params.top_p, draw.params.min_p, draw.uniform)
            for row, chunk in logit_rows(chunks)
            if (draw := chunk.draw) and is_plain(draw)
        ]
        logits = self._decoder.run(pack(chunks), orders)
        tokens = zip(orders, self._decoder.sampler.drawn(), strict=True)
        output = draw_step(logits, chunks, {order.row: token for order, token in tokens if token != NOT_FINITE})
        return lambda: output

    def close(self) -> None:
        self._decoder.close()


def prompt_share(spec: ModelSpec, position: int) -> int:
    """Prompt tokens that take about as long as 64 at the start, but enough of them to keep the cores busy."""
    least = _BUSY_ROWS * (spec.experts.count // spec.experts.top_k if spec.experts else 1)
    doubling = 4 * spec.hidden_size  # the position at which attention costs as much as the products
    return max(least, _BUSY_ROWS * round(4 * doubling / (doubling + position)))


def _divided(whole: Pool, spec: ModelSpec, limits: Limits, precision: Precision) -> list[Pool]:
    """Where only some layers have a window, they get a pool of their own."""
    window = max(spec.windows, default=0)
    if whole.window or not 0 < window < limits.max_seq_len:
        return [whole]
    windowed, blocks = precision.block_bytes(filter(spec.window, range(spec.layers))), whole.num_blocks
    full, second = precision.block_bytes() - windowed, replace(whole, window=window)
    # If a request of the greatest length would not fit, the windowed layers give up some of their memory to the others.
    wanted = -(-max(0, limits.blocks_per_request - blocks) * full // windowed)
    given = max(0, min(wanted, blocks // 2, blocks - second.blocks_to_hold(limits.max_seq_len)))
    return [replace(whole, num_blocks=blocks + given * windowed // full), replace(second, num_blocks=blocks - given)]


def _pool_size(size: int, weights: Mapping[str, Weight], limits: Limits, tokens: int | None) -> int:
    """Pages are touched only when used, so a generous pool costs nothing until the traffic needs it."""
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
