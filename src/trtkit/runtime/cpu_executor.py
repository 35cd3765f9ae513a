"""Runs steps on the CPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from trtkit.errors import TrtkitError
from trtkit.kernels.cpu import CpuDecoder, block_bytes
from trtkit.model.kv_cache import AUTO_KV, KvFormat
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.runtime.sampling import logprobs_of, sample
from trtkit.runtime.step import Chunk, StepOutput, pack

# A longer step is no faster a token on a CPU, and makes the requests that are decoding wait.
MAX_STEP_TOKENS = 512
_MAX_IDLE_BYTES = 512 * 2**20  # kept for prefix reuse alone
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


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
        self.num_blocks = _pool_size(block_bytes(spec, kv_format), weights, limits, kv_cache_tokens)
        self.max_idle_blocks = _MAX_IDLE_BYTES // block_bytes(spec, kv_format)
        self._decoder = CpuDecoder(spec, weights, limits, self.num_blocks, threads, kv_format=kv_format)

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        logits = self._decoder.run(pack(chunks))
        output, row = StepOutput([]), 0
        for chunk in chunks:
            if draw := chunk.draw:
                token = sample(logits[row], draw)
                if draw.params.logprobs is not None:
                    output.logprobs[len(output.tokens)] = logprobs_of(logits[row], token, draw.params.logprobs)
                output.tokens.append(token)
                row += 1
            elif chunk.wants_logits:
                output.logits.append(logits[row : row + len(chunk.tokens)])
                row += len(chunk.tokens)
        return lambda: output

    def close(self) -> None:
        self._decoder.close()


def _pool_size(size: int, weights: Mapping[str, Weight], limits: Limits, tokens: int | None) -> int:
    """Pages are touched only when used, so a generous pool costs nothing until the traffic needs it."""
    available = available_memory()
    if tokens is None:
        # The weights are mapped from disk, and would be read again at every step if the pool crowded them out.
        spare = available - sum({id(weight): weight.values.nbytes for weight in weights.values()}.values())
        return min(limits.usable_blocks, max(1, max(spare // 2, available // 8) // size))
    blocks = min(limits.usable_blocks, -(-tokens // BLOCK_SIZE))
    if blocks * size > available:
        raise TrtkitError(
            f"A KV cache of {tokens:,} tokens needs {blocks * size / 1e6:,.0f} MB, and {available / 1e6:,.0f} MB of "
            "memory is available. Lower --kv-cache-tokens."
        )
    return blocks


def available_memory() -> int:
    """In bytes, within a container's limit."""
    import psutil

    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.exists()]
    return min([int(psutil.virtual_memory().available), *(int(limit) for limit in limits if limit.isdigit())])
