"""Runs steps on the ONNX graph: as a plan in TensorRT, or as it is in onnxruntime.

All that the two share is here: the pools, the inputs and outputs, and the writes to the KV cache. A session only
hears the tensors' shapes and addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import numpy as np
import torch

from trtkit.errors import TrtkitError
from trtkit.kernels.batch import Batch
from trtkit.kernels.onnx.passes import LOGITS, NEW_KV, Ints, Pass, Size, kv_width, passes, pool_names
from trtkit.kernels.onnx.support import overflow
from trtkit.model.cache_spec import one_group
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import ModelSpec
from trtkit.runtime.executors.torch_reduction import reduce_tensor
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.step import Chunk, StepOutput, pack

Tensors = Mapping[str, torch.Tensor]

_ALIGNMENT = 256  # bytes, of every address that TensorRT is given


class Session(Protocol):
    device: str

    def scope(self) -> AbstractContextManager[object]:
        """Within it, torch's work is in order with the graph's."""

    def spare_bytes(self) -> int:
        """What the pools may take by default."""

    def zeros(self, shape: tuple[int, ...]) -> torch.Tensor:
        """In float16."""

    def keep(self, inputs: Tensors) -> None:
        """Gives the inputs that are the same in every pass."""

    def run(self, size: Size, inputs: Tensors, outputs: Tensors) -> None: ...


class GraphExecutor:
    overlaps = False

    def __init__(self, spec: ModelSpec, session: Session, profiles: Sequence[Size], num_blocks: int) -> None:
        self.num_blocks, self._spec, self._session, self._profiles = num_blocks, spec, session, profiles
        self.pools = [PoolConfig(num_blocks, one_group(spec.caches).window)]
        names, width = pool_names(spec), kv_width(spec)
        spaced = num_blocks + -num_blocks % (_ALIGNMENT // (2 * BLOCK_SIZE))
        with _memory_errors(), session.scope():
            # Zeros, because a mask cannot hide a NaN.
            self._cache = session.zeros((len(names), spaced * BLOCK_SIZE, width))
            pools = self._cache.view(len(names), spaced, BLOCK_SIZE, width)[:, :num_blocks]
            session.keep(dict(zip(names, pools, strict=True)))

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        with _memory_errors(), self._session.scope():
            output = reduce_tensor(self._logits(pack(chunks)), chunks)
        return lambda: output

    def close(self) -> None:
        if hasattr(self, "_session"):
            del self._session, self._cache
            torch.cuda.empty_cache()

    def _logits(self, batch: Batch) -> torch.Tensor:
        """Of the batch's `logit_rows`, on the session's device."""
        logits = self._cache.new_empty((len(batch.logit_rows), self._spec.vocab_size), dtype=torch.float32)
        for one in passes(self._spec, batch, self._profiles):
            logits[torch.as_tensor(one.logit_order, dtype=torch.long)] = self._run_pass(one)
        return logits

    def _run_pass(self, one: Pass) -> torch.Tensor:
        inputs = self._upload(one.inputs | {"cells": one.cells, "slots": one.slots})
        cells, slots = inputs.pop("cells"), inputs.pop("slots")
        pools, _, width = self._cache.shape
        new_kv = self._cache.new_empty((pools, one.size.requests, one.size.tokens, width))
        logits = self._cache.new_empty((len(inputs["logit_rows"]), self._spec.vocab_size), dtype=torch.float32)
        self._session.run(one.size, inputs, {LOGITS: logits, NEW_KV: new_kv})
        new_kv = new_kv.flatten(1, 2).index_select(1, cells)
        # Before the write: a block that held a NaN would spoil every request that is given it later.
        if not (logits.sum() + new_kv.sum(dtype=torch.float32)).isfinite():
            raise overflow("a step's results are not finite")
        self._cache[:, slots] = new_kv
        return logits[: len(one.logit_order)]

    def _upload(self, arrays: Mapping[str, Ints]) -> dict[str, torch.Tensor]:
        """In one transfer."""
        step = _ALIGNMENT // 4
        starts = np.cumsum([0, *(array.size + -array.size % step for array in arrays.values())]).tolist()
        joined = np.zeros(starts.pop(), np.int32)
        for array, start in zip(arrays.values(), starts, strict=True):
            joined[start : start + array.size] = array.ravel()
        moved = torch.from_numpy(joined).to(self._session.device)
        placed = zip(arrays.items(), starts, strict=True)
        return {name: moved[start : start + array.size].view(array.shape) for (name, array), start in placed}


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrtkitError("The GPU is out of memory. Lower --kv-cache-tokens, or the engine's limits.") from error
