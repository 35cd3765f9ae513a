"""Runs batches on the GPU. All but the longest steps are padded to a few sizes, and replayed from CUDA graphs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.attention.plan import DECODING_TOKENS, PlanSize
from trtkit.kernels.cuda.launch import ceil_div, only_compiling, padded
from trtkit.kernels.cuda.ops import CudaOps
from trtkit.kernels.cuda.packed_batch import Sections, flatten, padding, view
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.cuda.transfer import staged
from trtkit.model.decoder import forward
from trtkit.model.limits import Limits

GRAPH_TOKENS = 1024  # a longer step keeps the GPU busy for about as long as the host takes to launch it

# Takes `first` and `end`, and gives the float32 logits of a step's `logit_rows[first:end]`, until the next step starts.
Head = Callable[[int, int], torch.Tensor]


def graph_size(tokens: int) -> int:
    """Powers of two, and from 16 on a few sizes between them, so that little of a step is padding."""
    if tokens <= 16:
        return padded(tokens)
    unit = max(padded(tokens) // (8 if tokens <= 512 else 16), 8)
    return ceil_div(tokens, unit) * unit


def largest_graph(limits: Limits) -> int:
    return graph_size(min(max(GRAPH_TOKENS, limits.max_batch_size), limits.max_num_tokens))


class CudaDecoder:
    def __init__(self, state: DeviceState, limits: Limits) -> None:
        self._state, self._limits, self._largest_graph = state, limits, largest_graph(limits)
        self._graphs: dict[Sections, tuple[torch.cuda.CUDAGraph, Head]] = {}
        self._on_gpu = state.weights.device.type == "cuda"  # else Triton's interpreter runs the kernels
        if self._on_gpu:
            self._graph_pool = torch.cuda.graph_pool_handle()
            self._capture_stream = torch.cuda.Stream()
        # Graphs read their batch from a fixed address.
        largest = self._padded_sections(max(self._largest_graph, limits.max_num_tokens), prefill=True)
        self._input = state.sampled_tokens.new_zeros(largest.size + limits.usable_blocks)

    def start(self, batch: Batch) -> Head:
        """Starts a step. A negative token `t` stands for the token last sampled for slot `~t`."""
        plans, tokens = [planner.plan(batch) for planner in self._state.planners], len(batch.tokens)
        if tokens <= self._largest_graph:
            sections = self._padded_sections(graph_size(tokens), prefill=len(plans[0].prefill) > 0)
        else:
            # Room for a merge at least, since a grid cannot be empty.
            sizes = (PlanSize(len(plan.decode), max(len(plan.merges), 1), len(plan.prefill)) for plan in plans)
            sections = Sections(tokens, tuple(sizes))
        return self._start(flatten(batch, plans, sections), sections)

    def run(self, batch: Batch) -> torch.Tensor:
        return self.start(batch)(0, len(batch.logit_rows))

    def warm_up(self, logit_rows: int, advance: Callable[[float], None]) -> None:
        """Compiles every kernel and captures every graph that a step can need. `advance` hears of fractions of it.

        The largest comes first, so that the others fit in the memory that it took.
        """
        sizes = {graph_size(tokens) for tokens in range(1, self._largest_graph + 1)}
        # Beyond the graphs, a tile's shape changes at most once while the tokens double.
        tokens = self._largest_graph + 1
        while tokens < 2 * self._limits.max_num_tokens and self._largest_graph < self._limits.max_num_tokens:
            sizes.add(min(tokens, self._limits.max_num_tokens))
            tokens *= 2
        steps = {self._padded_sections(size, prefill) for size in sizes for prefill in (False, True)}

        def run_each(start: Callable[[Sections], Head]) -> None:
            for sections in sorted(steps, reverse=True):
                head = start(sections)
                for rows in (1, min(sections.tokens, logit_rows)):
                    head(0, rows)
                advance(0.5 / len(steps))

        self._input.zero_()
        with only_compiling():
            run_each(self._forward)
        run_each(lambda sections: self._start(padding(sections), sections))

    def _padded_sections(self, size: int, prefill: bool) -> Sections:
        """Sizes that a batch of decoding requests can have get a second graph, without the prefill kernel."""
        prefill = size > DECODING_TOKENS and (prefill or size > graph_size(self._limits.max_batch_size))
        return Sections(size, tuple(planner.largest(size, prefill) for planner in self._state.planners))

    def _start(self, flat: NDArray[np.int32], sections: Sections) -> Head:
        self._input[: len(flat)].copy_(staged(flat, self._input.device), non_blocking=True)
        if not self._on_gpu or sections.tokens > self._largest_graph:
            return self._forward(sections)
        if sections not in self._graphs:
            self._graphs[sections] = self._capture(sections)
        graph, head = self._graphs[sections]
        graph.replay()
        return head

    def _forward(self, sections: Sections) -> Head:
        ops = CudaOps(self._state, view(self._input, sections))
        return partial(ops.head, forward(self._state.spec, ops))

    def _capture(self, sections: Sections) -> tuple[torch.cuda.CUDAGraph, Head]:
        self._forward(sections)  # compiles the kernels, which cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would wait for the device and empty the allocator's cache each time.
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                return graph, self._forward(sections)
            finally:
                graph.capture_end()
