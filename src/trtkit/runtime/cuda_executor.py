"""Runs the scheduler's steps on one GPU. Submitting never waits, so the next step is planned while this one runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime.errors import OutOfResources

from trtkit.errors import TrtkitError
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.state import DeviceState, block_bytes, working_bytes
from trtkit.kernels.cuda.weights import DeviceWeights, upload
from trtkit.model.kv_cache import AUTO_KV, KvFormat
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.progress import progress
from trtkit.runtime.cuda_check import check_once
from trtkit.runtime.cuda_sampling import start_draws
from trtkit.runtime.pages import Pool, common_window
from trtkit.runtime.step import PENDING, Chunk, StepOutput, pack

_KV_SHARE_OF_FREE_MEMORY = 0.9
_LOGIT_ROWS = 512  # of a prompt at once, since each is as long as the vocabulary


class CudaExecutor:
    overlaps = True

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Weight] | DeviceWeights,
        limits: Limits,
        *,
        kv_format: KvFormat = AUTO_KV,
        kv_cache_tokens: int | None = None,
    ) -> None:
        """`weights` are as an engine stores them, or already on the device."""
        with _memory_errors():
            if not isinstance(weights, DeviceWeights):
                check_once(spec, weights, kv_format=kv_format)
                size = sum({id(weight): weight.values.nbytes for weight in weights.values()}.values())
                with progress("Loading the weights onto the GPU", size) as advance:
                    weights = upload(spec, weights, "cuda", advance)
            if kv_cache_tokens:
                blocks = -(-kv_cache_tokens // BLOCK_SIZE)
            else:
                blocks = _blocks_that_fit(spec, weights, limits, kv_format)
            self.num_blocks = min(blocks, limits.usable_blocks)
            # Attention's tiles of keys are up to two blocks long, so one may begin a block before the window.
            self.pools = [Pool(self.num_blocks, common_window(spec) and common_window(spec) + BLOCK_SIZE)]
            self._state = DeviceState(spec, weights, limits, self.num_blocks, kv_format)
            self._decoder = CudaDecoder(self._state, limits)

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        with _memory_errors():
            logits = [self._every_logit(chunk) for chunk in chunks if chunk.wants_logits]
            collect = self._start([chunk for chunk in chunks if not chunk.wants_logits])
        finished = torch.cuda.current_stream().record_event() if self._state.drawn.is_cuda else None

        def wait() -> StepOutput:
            if finished:
                finished.synchronize()
            return replace(collect() if collect else StepOutput([]), logits=logits)

        return wait

    def close(self) -> None:
        if hasattr(self, "_decoder"):
            if self._state.drawn.is_cuda:
                torch.cuda.synchronize()
            del self._decoder, self._state
            torch.cuda.empty_cache()

    def _start(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput] | None:
        if not chunks:
            return None
        batch = pack(chunks)
        if pending := [chunk.slot for chunk in chunks if chunk.tokens[0] == PENDING]:
            batch.tokens[batch.tokens == PENDING] = ~np.array(pending)
        logits = self._decoder.run(batch)
        draws = [chunk.draw for chunk in chunks if chunk.draw]
        slots = [chunk.slot for chunk in chunks if chunk.draw]
        return start_draws(logits, draws, slots, self._state.drawn) if draws else None

    def _every_logit(self, chunk: Chunk) -> NDArray[np.float32]:
        logits = np.empty((len(chunk.tokens), self._state.spec.vocab_size), np.float32)
        for first in range(0, len(logits), _LOGIT_ROWS):
            piece = replace(chunk, start=chunk.start + first, tokens=chunk.tokens[first : first + _LOGIT_ROWS])
            torch.from_numpy(logits[first : first + _LOGIT_ROWS]).copy_(self._decoder.run(pack([piece])))
        return logits


def _blocks_that_fit(spec: ModelSpec, weights: DeviceWeights, limits: Limits, kv_format: KvFormat) -> int:
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    needed = working_bytes(spec, weights, limits.max_num_tokens, max(limits.max_batch_size, _LOGIT_ROWS))
    blocks = int(_KV_SHARE_OF_FREE_MEMORY * (free - needed)) // block_bytes(spec, weights.dtype, kv_format)
    if blocks < 1:
        raise TrtkitError(
            f"The weights leave {free / 2**30:.1f} GiB of the GPU free, and a step needs {needed / 2**30:.1f} GiB "
            "before any KV cache. Lower --max-num-tokens, quantize with --layers all, or use --device cpu."
        )
    return blocks


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        raise TrtkitError(
            f"The GPU is out of memory ({free:.1f} of {total:.1f} GiB free). Quantize with --layers all, "
            "lower --kv-cache-tokens or --max-num-tokens, or use --device cpu."
        ) from None
    except OutOfResources as error:
        raise TrtkitError(
            f"A kernel for this model needs {error.required:,} of {error.name}, and this GPU has {error.limit:,}. "
            "Convert a float32 model with --dtype bfloat16, or use --device cpu."
        ) from None
