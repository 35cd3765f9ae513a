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
from trtkit.kernels.cuda.decoder import CudaDecoder, Head, largest_graph
from trtkit.kernels.cuda.state import DeviceState, block_bytes, plan_pages, working_bytes
from trtkit.kernels.cuda.transfer import send
from trtkit.kernels.cuda.weights import DeviceWeights, upload
from trtkit.model.cache_spec import one_group
from trtkit.model.kv_format import KvFormat
from trtkit.model.kv_plan import LayerCache, note_departures
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, total_bytes
from trtkit.progress import progress
from trtkit.runtime.executors.cuda_check import check_once
from trtkit.runtime.executors.cuda_sampling import CudaSampler
from trtkit.runtime.executors.torch_reduction import scoring_targets, split_logits, split_scores, start_scoring
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.step import PENDING, Chunk, Logprobs, SamplingMetadata, StepOutput, pack, rows_by_reduction

_KV_SHARE_OF_FREE_MEMORY = 0.9
_LOGIT_ROWS = 512  # at once, since each is as long as the vocabulary
_SCORED_ROWS = _LOGIT_ROWS // 2  # since their log-probabilities take as much again


def open_cuda_executor(
    spec: ModelSpec, stored: Mapping[str, Weight], limits: Limits, kv_format: KvFormat, kv_cache_tokens: int | None
) -> CudaExecutor:
    """From an engine's weights, once the kernels have passed their check."""
    kv_plan = plan_pages(spec, stored, kv_format)
    note_departures(kv_format, kv_plan)
    with _memory_errors():
        check_once(spec, stored, kv_format=kv_format)
        with progress("Loading the weights onto the GPU", total_bytes(stored)) as advance:
            weights = upload(spec, stored, "cuda", advance)
    return CudaExecutor(spec, weights, limits, kv_plan=kv_plan, kv_cache_tokens=kv_cache_tokens)


class CudaExecutor:
    overlaps = True

    def __init__(
        self,
        spec: ModelSpec,
        weights: DeviceWeights,
        limits: Limits,
        *,
        kv_plan: Sequence[LayerCache],
        kv_cache_tokens: int | None = None,
    ) -> None:
        with _memory_errors():
            if kv_cache_tokens:
                blocks = -(-kv_cache_tokens // BLOCK_SIZE)
            else:
                blocks = _blocks_that_fit(spec, weights, limits, kv_plan)
            self.num_blocks = min(blocks, limits.usable_blocks)
            pool = PoolConfig(self.num_blocks, one_group(spec.caches).window)
            # Attention's tiles of keys are up to two blocks long, so one may begin a block before the window.
            self.pools = [replace(pool, window=pool.window + BLOCK_SIZE) if pool.window else pool]
            self._state = DeviceState(spec, weights, limits, self.num_blocks, kv_plan)
            self._sampler = CudaSampler(self._state.sampled_tokens, spec.vocab_size)
            self._decoder = CudaDecoder(self._state, limits)
            if self._state.sampled_tokens.is_cuda:
                self.warm_up()

    def warm_up(self) -> None:
        """So that no request waits for a kernel to compile or a graph to be captured."""
        with progress("Compiling kernels and capturing CUDA graphs", 1) as advance:
            self._decoder.warm_up(_logit_rows(len(self._state.sampled_tokens)), advance)
            logits = self._state.sampled_tokens.new_zeros((1, self._state.spec.vocab_size), dtype=torch.float32)
            params = SamplingParams(presence_penalty=1, logprobs=1)
            self._sampler.start(logits, [SamplingMetadata(params, 0.5, [0, 0], 1, np.ones(logits.shape[1], bool))], [0])

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        batch, rows = pack(chunks), rows_by_reduction(chunks)
        # The head computes a run of rows at a time, so the rows of each reduction go together.
        if rows.scored or rows.raw:
            batch.logit_rows[:] = batch.logit_rows[rows.sampled + rows.scored + rows.raw]
        first_scored, first_raw = len(rows.sampled), len(rows.sampled) + len(rows.scored)
        if pending := [chunk.slot for chunk in chunks if chunk.tokens[0] == PENDING]:
            batch.tokens[batch.tokens == PENDING] = ~np.array(pending)
        with _memory_errors():
            head = self._decoder.start(batch)
            sampled = self._start_sampling(head, chunks)
            scored = self._start_scoring(head, first_scored, chunks) if rows.scored else []
            logits = split_logits(self._copy_logits(head, first_raw, len(batch.logit_rows)), chunks) if rows.raw else []
        finished = torch.cuda.current_stream().record_event() if self._state.sampled_tokens.is_cuda else None

        def wait() -> StepOutput:
            if finished:
                finished.synchronize()
            output = StepOutput([], logits=logits)
            for part in (collect() for collect in sampled):
                output.logprobs |= {len(output.tokens) + index: entry for index, entry in part.logprobs.items()}
                output.tokens += part.tokens
            if scored:
                output.scores = split_scores((entry for collect in scored for entry in collect()), chunks)
            return output

        return wait

    def close(self) -> None:
        if hasattr(self, "_decoder"):
            if self._state.sampled_tokens.is_cuda:
                torch.cuda.synchronize()
            del self._decoder, self._sampler, self._state
            torch.cuda.empty_cache()

    def _start_sampling(self, head: Head, chunks: Sequence[Chunk]) -> list[Callable[[], StepOutput]]:
        """In one go, unless draft tokens make more rows than there is memory for."""
        samples = [sampling for chunk in chunks for sampling in chunk.samples]
        slots = [chunk.slot for chunk in chunks for _ in chunk.samples]
        started, first = [], 0
        while first < len(samples):
            end = min(first + _logit_rows(len(self._state.sampled_tokens)), len(samples))
            if end < len(samples):
                end -= len(samples[end].draft_tokens)  # a chunk's rows stay together
            started.append(self._sampler.start(head(first, end), samples[first:end], slots[first:end]))
            first = end
        return started

    def _start_scoring(self, head: Head, first: int, chunks: Sequence[Chunk]) -> list[Callable[[], list[Logprobs]]]:
        targets, top_ks = scoring_targets(chunks)
        on_device, started = send(np.array(targets), self._state.sampled_tokens.device), []
        for start in range(0, len(targets), _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, len(targets))
            logprobs = head(first + start, first + end).log_softmax(-1)
            started.append(start_scoring(logprobs, on_device[start:end], top_ks[start:end]))
            del logprobs
        return started

    def _copy_logits(self, head: Head, first: int, end: int) -> NDArray[np.float32]:
        logits = np.empty((end - first, self._state.spec.vocab_size), np.float32)
        for row in range(0, len(logits), _LOGIT_ROWS):
            rows = head(first + row, min(first + row + _LOGIT_ROWS, end))
            torch.from_numpy(logits[row : row + _LOGIT_ROWS]).copy_(rows)
        return logits


def _logit_rows(max_batch_size: int) -> int:
    """The most that are computed at once."""
    return max(max_batch_size, _LOGIT_ROWS)


def _blocks_that_fit(spec: ModelSpec, weights: DeviceWeights, limits: Limits, kv_plan: Sequence[LayerCache]) -> int:
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    needed = (
        working_bytes(spec, weights, limits.max_num_tokens, _logit_rows(limits.max_batch_size))
        # The graphs share a pool, and their outputs together take about as much again.
        + 2 * working_bytes(spec, weights, largest_graph(limits), 0)
        + 4 * limits.max_batch_size * spec.vocab_size  # the sampler's counts
    )
    blocks = int(_KV_SHARE_OF_FREE_MEMORY * (free - needed)) // block_bytes(spec, weights.dtype, kv_plan)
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
