"""Runs batches on the GPU. Decoding steps are replayed from CUDA graphs, one for each of a few batch sizes."""

import torch

from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.launch import ceil_div, padded
from trtkit.kernels.cuda.layout import Sections, flatten, view
from trtkit.kernels.cuda.ops import CudaOps
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.cuda.transfer import send, staged
from trtkit.model.decoder import forward
from trtkit.model.limits import Limits


def graph_size(requests: int) -> int:
    """Powers of two, and from 16 on a few sizes between them, so that little of a step is padding."""
    if requests <= 16:
        return padded(requests)
    unit = max(padded(requests) // 8, 8)
    return ceil_div(requests, unit) * unit


class CudaDecoder:
    def __init__(self, state: DeviceState, limits: Limits) -> None:
        self._state, self._limits = state, limits
        self._graphs: dict[Sections, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._on_gpu = state.weights.device.type == "cuda"  # else Triton's interpreter runs the kernels
        if self._on_gpu:
            self._graph_pool = torch.cuda.graph_pool_handle()
            self._capture_stream = torch.cuda.Stream()
        # Graphs read their batch from a fixed address. A request has at most a tile for each head.
        requests = graph_size(limits.max_batch_size)
        size = requests * (4 + 5 * state.spec.heads + limits.blocks_per_request) + 32
        self._graph_input = state.drawn.new_zeros(size)
        self._graph_output = state.drawn.new_empty((requests, state.spec.vocab_size), dtype=torch.float32)

    def run(self, batch: Batch) -> torch.Tensor:
        """Starts the step and returns its float32 logits, which the next step may overwrite.

        A negative token `t` stands for the token last drawn for slot `~t`.
        """
        spec, item, requests = self._state.spec, self._state.weights.dtype.itemsize, len(batch.lengths)
        if not requests == len(batch.tokens) == len(batch.logit_rows):
            flat, sections = flatten(batch, spec, item)
            return self._forward(send(flat, self._state.weights.device), sections)

        flat, sections = flatten(batch, spec, item, padding=graph_size(requests) - requests)
        self._graph_input[: len(flat)].copy_(staged(flat, self._graph_input.device), non_blocking=True)
        if captured := self._graphs.get(sections):
            graph, logits = captured
            graph.replay()
        else:
            # This run also compiles the kernels, which cannot happen during a capture.
            logits = self._forward(self._graph_input, sections)
            if self._on_gpu:
                self._graphs[sections] = self._capture(sections)
        return logits[:requests]

    def _forward(self, flat: torch.Tensor, sections: Sections) -> torch.Tensor:
        logits = forward(self._state.spec, CudaOps(self._state, view(flat, sections)))
        assert isinstance(logits, torch.Tensor)
        return logits[0]

    def _capture(self, sections: Sections) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would stall the running steps to empty the allocator's cache.
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                # Through one shared buffer, so that memory does not grow with the number of graphs.
                logits = self._graph_output[: sections.tokens].copy_(self._forward(self._graph_input, sections))
            finally:
                graph.capture_end()
        return graph, logits
