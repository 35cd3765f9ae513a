"""Any `Model`, run by transformers in float32 a layer at a time, so that memory never holds all its weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.kernels.input_rounding import Rounding
from trtkit.measure.backward import Backward
from trtkit.measure.layer_runner import LayerCall, LayerRunner
from trtkit.measure.network_weights import Block, MatrixId, NetworkWeights, text_block, text_weights
from trtkit.measure.network_weights import transformers_has as transformers_has
from trtkit.measure.taps import Taps
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.weights import Weight
from trtkit.progress import counted

# Is given a weight's name, which matrix of its stack is meant, and the input of that matrix's GEMM, a row a token.
Observer = Callable[[str, int, torch.Tensor], object]
KV_CACHE = "the KV cache"  # under this name it is given keys and values, as attention reads them


class Gemm(NamedTuple):
    """What one matrix met in one window, a row a token."""

    window: int
    name: str
    matrix: int
    inputs: torch.Tensor
    gradients: torch.Tensor  # of the loss, by the GEMM's outputs


class Reference:
    """Iterate over `layers(windows)` to its end, or call `run`, and then over `logits()` if they are wanted.

    Quantized weights are dequantized, and their inputs rounded if their format says so.
    A `kv_format` without scales casts keys and values as they are, as TensorRT-LLM's PyTorch backend does.
    """

    def __init__(
        self, model: Model, kv_format: KvFormat = AUTO_KV, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        self.spec, self._model, self._kv_format = model.manifest.spec, model, kv_format
        self._own_block = text_block(model)
        self._substitutes: dict[MatrixId, Block] = {}
        self._roundings: dict[MatrixId, Rounding] = {}  # of the matrices that were read last
        self._weights = NetworkWeights(model, self._block)
        self._runner = LayerRunner(self._weights.tree, dtype, device)
        self._layer, self._is_stale = 0, False
        self._observer: Observer | None = None
        self._cache_reads: Counter[int] = Counter()  # by layer, in this run

    def layers(self, windows: Sequence[Sequence[int]]) -> Generator[int, None, None]:
        """Yields each layer's index once it is loaded, and runs it when the next is asked for.

        The order is the model's own: a looped model repeats layers, and text skips cross-attention.
        """
        self._cache_reads.clear()
        with closing(self._runner.layers(windows)) as layers:
            for self._layer in layers:
                self._cache_reads[self._layer] += 0
                try:
                    yield self._layer
                    self.advance()
                finally:
                    self._substitutes, self._observer, self._is_stale = {}, None, False
        if self._kv_format.quantized:
            self.layers_with_cache(len(windows))

    def layers_with_cache(self, windows: int) -> list[int]:
        """Of those that were just run, and observed. Refuses a model whose keys and values did not all show."""
        matrices = self._runner.outline.matrices.values()
        attending = sorted(self._cache_reads.keys() & {x.layer for x in matrices if x.role == "attention"})
        if not attending or any(self._cache_reads[layer] < 2 * windows for layer in attending):
            cause = "computes attention in a way that hides its keys and values" if attending else "has no KV cache"
            raise TrtkitError(f"{self._model.manifest.source} {cause}. Leave out --kv-cache.")
        return attending

    def run(self, windows: Sequence[Sequence[int]], description: str) -> None:
        for _ in counted(self.layers(windows), description, self.spec.layers):
            pass

    def run_first(self, layers: int, window: Sequence[int]) -> None:
        """As if the model had no later layers."""
        outputs: list[Any] = []

        def run_or_skip(call: LayerCall) -> Any:
            if call.layer < layers:
                outputs[:] = [call.run()]
            return outputs[0]

        for layer in self._runner.layers([window]):
            self._layer = layer
            self._runner.run(self._taps(None), instead=run_or_skip)

    def hidden_states(self) -> list[torch.Tensor]:
        """The current layer's input, for each window that has not run through it."""
        return [call.hidden_states for call in self._runner.calls]

    def observe(self, observer: Observer) -> None:
        """Shows it the current layer's inputs when that runs."""
        self._observer = observer

    def rehearse(
        self, observer: Observer | None = None, windows: Iterable[int] | None = None
    ) -> Iterator[torch.Tensor]:
        """Runs the current layer on a copy of each window's inputs, and yields its hidden states. Nothing advances."""
        return self._runner.rehearse(self._taps(observer), windows)

    def advance(self, windows: Iterable[int] | None = None) -> None:
        """Runs the current layer now, for the windows with these indices or all that are left."""
        self._runner.run(self._taps(self._observer), windows)

    def substitute(self, name: str, values: torch.Tensor | Weight, matrix: int = 0) -> None:
        """A whole matrix or vector, as `Model.block` would give it. It holds until the next layer."""
        whole = values if isinstance(values, Weight) else Weight.floats(values.detach().float().cpu().numpy().copy())
        self._substitutes[MatrixId(name, matrix)] = lambda _, rows, __: whole.select(slice(rows.start, rows.stop))
        self._is_stale = True

    def borrow(self, other: Model, names: Iterable[str]) -> None:
        """Substitutes these of another model's `text_weights`."""
        weights, block = text_weights(other), text_block(other)
        for name in names:
            for matrix in range(weights[name].stack_shape[0]):
                self._substitutes[MatrixId(name, matrix)] = block
                self._is_stale = True

    def logits(self, observer: Observer | None = None) -> Generator[Iterator[NDArray[np.float32]], None, None]:
        """For each window in turn, [positions, vocabulary] in blocks of positions. A long one's are many gigabytes."""
        return self._runner.logits(Taps(observer and partial(self._show, observer), self._round))

    def gradients(
        self, windows: Sequence[Sequence[int]], scratch: Path, seed: int = 0
    ) -> Iterator[tuple[int, Iterator[Gemm]]]:
        """Each layer, the last first, with the GEMMs of its attention and FFN weights. Inputs are not rounded.

        The loss is the summed NLL of tokens sampled from the model's predictions. `scratch` takes every layer's input.
        """
        backward = Backward(self._runner, scratch)
        backward.forward(windows, seed)
        with closing(backward.layers()) as layers:
            for layer in layers:
                yield layer, (gemms := self._gemms(backward, layer))
                for _ in gemms:  # the layers before it need every window's gradient
                    pass

    def _block(self, name: str, rows: range, matrix: int) -> Weight:
        own = MatrixId(name, matrix)
        weight = self._substitutes.get(own, self._own_block)(name, rows, matrix)
        if rounding := Rounding.of_inputs(weight):
            self._roundings[own] = rounding
        else:
            self._roundings.pop(own, None)
        return weight

    def _taps(self, observer: Observer | None) -> Taps:
        if self._is_stale:
            self._runner.load(self._layer)
            self._is_stale = False
        return Taps(
            inputs=observer and partial(self._show, observer),
            rounding=self._round if self._roundings else None,
            kv=partial(self._cached, observer) if observer or self._kv_format.quantized else None,
        )

    def _show(self, observer: Observer, parameter: str, expert: int, rows: torch.Tensor) -> None:
        for name, matrix in self._weights.beginning.get(MatrixId(parameter, expert), ()):
            observer(name, matrix, rows)

    def _round(self, parameter: str, expert: int, rows: torch.Tensor) -> torch.Tensor:
        # Matrices that are fused have one input scale.
        first = next(iter(self._weights.within.get(MatrixId(parameter, expert), ())), None)
        return self._roundings[first](rows) if first in self._roundings else rows

    def _cached(self, observer: Observer | None, values: torch.Tensor) -> torch.Tensor:
        self._cache_reads[self._layer] += 1
        if observer:
            observer(KV_CACHE, 0, values)
        if not self._kv_format.quantized:
            return values
        return Rounding(self._kv_format.dtype, self._kv_format.scale_of(self._layer) or 1.0)(values)

    def _gemms(self, backward: Backward, layer: int) -> Iterator[Gemm]:
        origins = self._origins_of_outputs(layer)
        heard: dict[MatrixId, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

        def hear(parameter: str, expert: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
            heard[MatrixId(parameter, expert)].append((inputs, gradients))

        for window in backward.run(Taps(gradients=hear)):
            for own, parts in origins.items():
                height = self._model.weights[own.name].stack_shape[1]
                for calls in zip(*(heard[parameter] for parameter, _, _ in parts), strict=False):
                    inputs = calls[0][0]
                    gradients = inputs.new_zeros(len(inputs), height)
                    for (_, outputs, rows), (_, of_parameter) in zip(parts, calls, strict=True):
                        gradients[:, rows] = of_parameter[:, outputs]
                    yield Gemm(window, *own, inputs, gradients)
            heard.clear()

    def _origins_of_outputs(self, layer: int) -> dict[MatrixId, list[tuple[MatrixId, Any, Any]]]:
        """For each matrix, the parameters that it goes into, each with its outputs and the rows that they were.

        Loading may fuse, cut, interleave or permute rows, so this loads weights that hold their row numbers.
        """
        weights, matrices = self._model.weights, self._weights.tree.outline.matrices
        wanted = {
            parameter: listed
            for parameter, within in self._weights.within.items()
            if matrices[parameter.name].layer == layer
            and (listed := [x for x in within if weights[x.name].role in ("attention", "ffn")])
        }
        firsts, count = {}, 1
        for own in dict.fromkeys(x for listed in wanted.values() for x in listed):
            firsts[own], count = count, count + weights[own.name].stack_shape[1]

        def row_numbers(name: str, rows: range, matrix: int) -> Weight:
            numbers = firsts[MatrixId(name, matrix)] + np.arange(rows.start, rows.stop, dtype=np.float32)
            return Weight.floats(np.repeat(numbers[:, None], weights[name].shape[-1], axis=1))

        self._substitutes, numbers = dict.fromkeys(firsts, row_numbers), {}
        try:
            for name in dict.fromkeys(parameter.name for parameter in wanted):
                tensor = self._weights.tree.materialize(self._runner.network, [name])[name]
                numbers[name] = tensor.select(-2 if matrices[name].transposed else -1, 0).long()
        finally:
            self._substitutes = {}
        origins = defaultdict(list)
        for parameter, listed in wanted.items():
            outputs = numbers[parameter.name].view(-1, numbers[parameter.name].shape[-1])[parameter.matrix]
            for own in listed:
                rows = outputs - firsts[own]
                is_own = (rows >= 0) & (rows < weights[own.name].stack_shape[1])
                origins[own].append((parameter, _compact(is_own.nonzero()[:, 0]), _compact(rows[is_own])))
        return origins


def _compact(indices: torch.Tensor) -> torch.Tensor | slice:
    """Copying a slice is several times as fast."""
    is_run = len(indices) > 0 and bool((indices.diff() == 1).all())
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_run else indices
