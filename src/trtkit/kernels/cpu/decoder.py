"""Runs batches through a model on the CPU."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.kernels.batch import Batch
from trtkit.kernels.cpu.jit.cores import default_threads
from trtkit.kernels.cpu.jit.threads import KernelThreads
from trtkit.kernels.cpu.ops import CpuOps
from trtkit.kernels.cpu.precision import Precision
from trtkit.kernels.cpu.recorder import Recorder
from trtkit.kernels.cpu.recurrent.state_memory import StateSlots
from trtkit.kernels.cpu.sampler import Sampler, SamplingTask
from trtkit.model.cache_spec import CacheGroup, one_group
from trtkit.model.decoder import forward
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.lora import Lora
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight

_FEW_VALUES = 256


class CpuDecoder:
    """A model with its KV cache and threads. `weights` are as an engine stores them, and are read in place.

    `pools` has the number of blocks of each cache group, in the order of a batch's `paging`. A number alone is one pool
    for all layers. A `precision` that was worked out already replaces `kv_format`. Recurrent layers have a slot for
    each request of a batch, unless `state_slots` says otherwise.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Weight],
        limits: Limits,
        pools: int | Mapping[CacheGroup, int],
        threads: int | None = None,
        kv_format: KvFormat = AUTO_KV,
        precision: Precision | None = None,
        state_slots: StateSlots | None = None,
        loras: Sequence[Lora] = (),
    ) -> None:
        if threads is not None and threads < 1:
            raise TrtkitError(f"The number of threads must be at least 1, not {threads}.")
        precision = precision or Precision(spec, weights, kv_format)
        self.spec, self.limits = spec, limits
        self.pools = {one_group(spec.caches): pools} if isinstance(pools, int) else pools
        self.kv_plan = [cache.held for cache in precision.caches]
        self.threads = threads or default_threads()
        self._positions = (
            min(limits.max_seq_len, spec.max_positions) if spec.positions == "learned" else limits.max_seq_len
        )

        recorder = Recorder(spec, weights, limits, self.threads)
        recurrent = None
        if any(spec.states):
            from trtkit.kernels.cpu.recurrent.ops import RecurrentOps

            recurrent = RecurrentOps(recorder, state_slots or StateSlots(limits.max_batch_size))
        self._state_planner = recurrent.planner if recurrent else None
        self._lora = None
        if loras:
            from trtkit.kernels.cpu.lora.ops import LoraOps

            self._lora = LoraOps(recorder, loras)
        ops = CpuOps(recorder, self.pools, precision, recurrent, addends=self._lora.addend if self._lora else None)
        forward(spec, ops)
        if self._lora:
            self._lora.check_all_applied()
        self._buffers = ops.batches
        self._router_logits, self._router_logits_are_narrow = ops.router_logits, ops.router_logits_are_narrow
        self._logits = ops.logits_target
        self.sampler = Sampler(recorder.program, spec.vocab_size, limits.max_num_tokens, self.threads)
        self._workers: KernelThreads | None = KernelThreads(recorder.program, self.threads)
        self._stop_threads = weakref.finalize(self, self._workers.close)
        self._lock = threading.Lock()

    def run(self, batch: Batch, tasks: Sequence[SamplingTask] = ()) -> NDArray[np.float32]:
        """Writes the batch's keys, values and states to the cache. Returns [len(batch.logit_rows), vocabulary].

        `sampler.sampled_tokens()` then has the tokens of `tasks`.
        """
        self._check(batch)
        logits = np.empty((len(batch.logit_rows), self.spec.vocab_size), np.float32)
        with self._lock:
            if self._workers is None:
                raise TrtkitError("This decoder has been closed.")
            for buffers, (slots, all_tables) in zip(self._buffers, batch.paging, strict=True):
                tables = all_tables[:, : self.limits.blocks_per_request]
                buffers.cache_slots[: len(slots)] = slots
                buffers.block_tables[: tables.size] = tables.ravel()
            # The groups share the rest.
            buffers.tokens[: len(batch.tokens)] = batch.tokens
            buffers.positions[: len(batch.tokens)] = batch.positions
            buffers.query_starts[: len(batch.query_starts)] = batch.query_starts
            buffers.logit_rows[: len(logits)] = batch.logit_rows
            buffers.token_count[0], buffers.logit_count[0] = len(batch.tokens), len(logits)
            buffers.request_count[0], buffers.table_width[0] = tables.shape
            if self._state_planner:
                self._state_planner.assign(batch)
            self._logits.point_to(logits)
            self.sampler.set_tasks(logits, tasks)
            if self._lora:
                self._lora.assign(batch)
            self._workers.run()
        return logits

    def router_logits(self, logit_rows: NDArray[np.int32]) -> NDArray[np.float32]:
        """[logit rows, experts]: the last expert layer's, in the latest step, whose `logit_rows` these are."""
        assert self._router_logits
        rows = np.arange(len(logit_rows)) if self._router_logits_are_narrow else logit_rows
        return np.asarray(self._router_logits.values.reshape(-1, self._router_logits.width)[rows])

    def close(self) -> None:
        """Ends the threads, and lets go of the cache and the weights."""
        with self._lock:
            self._stop_threads()
            self._workers = self._lora = None

    def _check(self, batch: Batch) -> None:
        """Kernels check no bounds, so every index is checked here."""
        tokens, (requests, table_width) = len(batch.tokens), batch.paging[0].block_tables.shape
        limits, starts = self.limits, batch.query_starts.tolist()
        if max(tokens, len(batch.logit_rows)) > limits.max_num_tokens or requests > limits.max_batch_size:
            raise ValueError(f"A step of {tokens} tokens in {requests} requests is beyond {limits}.")
        counts = [end - start for start, end in pairwise(starts)]
        if len(counts) != requests or starts[0] or starts[-1] != tokens:
            raise ValueError("The batch's arrays disagree about its size.")
        ends = zip(counts, batch.lengths.tolist(), strict=True)
        if batch.positions.tolist() != [position for count, end in ends for position in range(end - count, end)]:
            raise ValueError("A request's positions must run up to its length.")
        _check_range("token", batch.tokens, self.spec.vocab_size)
        _check_range("position", batch.positions, min(self._positions, table_width * BLOCK_SIZE))
        _check_range("logit row", batch.logit_rows, tokens)
        if (logit_rows := batch.logit_rows.tolist()) != sorted(logit_rows):
            raise ValueError("The logit rows must ascend.")
        for blocks, (slots, tables) in zip(self.pools.values(), batch.paging, strict=True):
            if len(slots) != tokens or tables.shape != (requests, table_width):
                raise ValueError("The batch's arrays disagree about its size.")
            _check_range("cache slot", slots, blocks * BLOCK_SIZE)
            _check_range("block", tables, blocks)


def _check_range(what: str, values: NDArray[Any], limit: int) -> None:
    # A step leaves the caches cold, and then each NumPy call takes as long as Python does over many values.
    extremes = values.ravel().tolist() if values.size <= _FEW_VALUES else [values.min(), values.max()]
    if extremes and (min(extremes) < 0 or max(extremes) >= limit):
        raise ValueError(f"A {what} is outside 0 to {limit - 1}.")
