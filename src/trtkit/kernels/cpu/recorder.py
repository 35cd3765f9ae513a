"""What all operations share while a step is recorded: its program, its batch, the weights and the activations."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.jit.language import Floats
from trtkit.kernels.cpu.jit.program import KernelCall, Program
from trtkit.kernels.cpu.logit_rows import narrow_batch
from trtkit.kernels.cpu.memory import reserve
from trtkit.kernels.cpu.records import BatchBuffers, Columns, NormParams
from trtkit.kernels.panels import unpack
from trtkit.model.formats import to_float32
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory


class RowBuffer:
    """Rows of activations. Once nothing refers to this object, launches that are recorded later reuse its memory."""

    def __init__(self, values: Floats, width: int) -> None:
        self.values, self.width = values, width

    def columns(self, first: int = 0) -> Columns:
        return Columns(self.values[first:], self.width)


class Recorder:
    def __init__(self, spec: ModelSpec, weights: Mapping[str, Weight], limits: Limits, threads: int) -> None:
        self.spec, self.weights, self.limits, self.threads = spec, weights, limits, threads
        self.inventory = inventory(spec)
        self.program = Program()
        self.batch = BatchBuffers(
            tokens=reserve(limits.max_num_tokens, np.int32),
            positions=reserve(limits.max_num_tokens, np.int32),
            cache_slots=np.empty(0, np.int32),
            query_starts=reserve(limits.max_batch_size + 1, np.int32),
            block_tables=np.empty(0, np.int32),
            logit_rows=reserve(limits.max_num_tokens, np.int32),
            token_count=self.program.counter(),
            request_count=self.program.counter(),
            logit_count=self.program.counter(),
            table_width=self.program.counter(),
        )
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by floats a token

    def paged_batch(self) -> BatchBuffers:
        """The batch, with new room for the paging of one cache group."""
        return self.batch._replace(
            cache_slots=reserve(self.limits.max_num_tokens, np.int32),
            block_tables=reserve(self.limits.max_batch_size * self.limits.blocks_per_request, np.int32),
        )

    def narrow(self) -> None:
        """Launches that are recorded from here on see only the tokens whose logits are wanted."""
        whole, tokens = self.batch, self.limits.max_num_tokens
        self.batch = whole._replace(
            tokens=reserve(tokens, np.int32),
            positions=reserve(tokens, np.int32),
            query_starts=reserve(self.limits.max_batch_size + 1, np.int32),
            logit_rows=reserve(tokens, np.int32),
            token_count=whole.logit_count,
        )
        self.once(KernelCall(narrow_batch, narrow=self.batch, whole=whole))

    def rows(self, width: int, rows_per_token: int = 1) -> RowBuffer:
        free = self._free[width * rows_per_token]
        rows = RowBuffer(free.pop() if free else reserve(self.limits.max_num_tokens * width * rows_per_token), width)
        weakref.finalize(rows, free.append, rows.values)
        return rows

    def for_each_token(self, call: KernelCall, tasks: int = 1) -> None:
        self.program.add(call, self.batch.token_count, tasks)

    def once(self, call: KernelCall) -> None:
        """As one task in each step."""
        self.program.add(call, self.program.once)

    def vector(self, name: str) -> NDArray[np.float32] | None:
        """A small weight's plain values, whatever its axes. None if the model has no such weight."""
        if name not in self.inventory:
            return None
        return np.ascontiguousarray(to_float32(unpack(self.weights[name].values, self.inventory[name].shape)))

    def norm_params(self, name: str, eps: float) -> NormParams:
        """Its weight is null if the model has no such norm."""
        centered = name in self.inventory and self.inventory[name].centered
        return NormParams(self.vector(name), self.vector(f"{name}.bias"), float(eps), centered)
