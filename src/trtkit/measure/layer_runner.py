"""Runs many windows through any decoder, a layer at a time, so that memory holds one layer's weights.

Each window has its own call of transformers' forward pass, in a greenlet that pauses before every layer. Whatever a
model passes between layers (shared KV, per-layer embeddings, several residual streams) stays in that call's frames.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray

from trtkit.convert.module_tree.model import TreeWeights
from trtkit.convert.module_tree.paged import PagedNetwork
from trtkit.errors import TrtkitError
from trtkit.measure.taps import InputObserver, MatrixInputs

_LOGIT_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class _LayerCall:
    layer: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _DecoderReturned(Exception):
    """Ends a forward pass before the head, with the decoder's output as its argument."""


class LayerRunner:
    """Iterate over `layers(windows)` to its end, and then over `logits()` if they are wanted."""

    def __init__(self, weights: TreeWeights, dtype: torch.dtype = torch.float32) -> None:
        self.outline = weights.outline
        self._name = weights.name
        self._paged = PagedNetwork(weights, dtype)
        self._network = self._paged.network
        self._decoder = self._network.get_submodule(self.outline.decoder)
        self._layers = [self._network.get_submodule(path) for path in self.outline.layers]
        self._windows: list[torch.Tensor] = []
        self._calls: list[_LayerCall] = []  # for each window, the call before which it is paused
        self._outputs: list[Any] = []  # for each window, what the decoder returned
        self._observer: InputObserver | None = None
        self._passes: list[greenlet] = []

    def layers(self, windows: Sequence[Sequence[int]]) -> Generator[int, None, None]:
        """Yields each layer's index once it is loaded, and runs it when the next is asked for.

        The order is the model's own: a looped model repeats layers, and text skips cross-attention.
        """
        self._windows, self._outputs = [torch.tensor([list(window)]) for window in windows], []
        self._passes = [greenlet(partial(self._forward, window)) for window in self._windows]
        with ExitStack() as stack:
            stack.callback(self._abandon)
            for index, layer in enumerate(self._layers):
                stack.enter_context(mock.patch.object(layer, "forward", partial(self._pause, index, layer.forward)))
            stack.enter_context(self._decoder.register_forward_hook(_end_pass))
            self._advance()
            while self._calls:
                self._paged.drop()
                self._paged.load(self.outline.layers[self._calls[0].layer])
                yield self._calls[0].layer
                self._advance()

    def observe(self, observer: InputObserver) -> None:
        """Shows it the inputs of the current layer's matrices when that layer runs."""
        self._observer = observer

    def rehearse(self, observer: InputObserver | None = None) -> Iterator[torch.Tensor]:
        """Runs the current layer on a copy of each window's inputs, and yields its hidden states. Nothing advances."""
        for call in self._calls:
            args, kwargs = copy.deepcopy((call.args, call.kwargs))
            with torch.no_grad(), self._observed(observer):
                output = self._layers[call.layer](*args, **kwargs)
            yield output[0] if isinstance(output, (tuple, list)) else output

    def matrix(self, name: str, expert: int = 0) -> torch.Tensor:
        """A view of a parameter as [out, in]. What is written to it holds until the next layer is loaded."""
        tensor = self._paged.tensor(name)
        tensor = tensor[expert] if tensor.ndim == 3 else tensor
        return tensor.T if self.outline.matrices[name].transposed else tensor

    def logits(self, observer: InputObserver | None = None) -> Generator[Iterator[NDArray[np.float32]], None, None]:
        """For each window in turn, [positions, vocabulary] in blocks of positions. A long one's are many gigabytes."""
        step = max(_LOGIT_ELEMENTS // self.outline.vocab_size, 1)
        try:
            self._paged.tensor(self.outline.head)
            for window, output in zip(self._windows, self._outputs, strict=True):
                starts = range(0, window.shape[1], step)
                yield map(partial(self._head, window, output, observer), (slice(at, at + step) for at in starts))
        finally:
            self._paged.drop()

    def _head(
        self, window: torch.Tensor, output: Any, observer: InputObserver | None, positions: slice
    ) -> NDArray[np.float32]:
        """The model's own forward pass around the decoder, as it may scale or cap the logits."""
        head = self._network.get_submodule(self.outline.head.removesuffix(".weight"))
        with (
            torch.no_grad(),
            mock.patch.object(self._decoder, "forward", lambda *_, **__: copy.copy(output)),
            head.register_forward_pre_hook(lambda _, args: (args[0][..., positions, :], *args[1:])),
            self._observed(observer),
        ):
            logits: NDArray[np.float32] = self._network(input_ids=window, use_cache=False).logits[0].float().numpy()
        return logits

    def _forward(self, window: torch.Tensor) -> Any:
        # Some releases of transformers pass shared KV from layer to layer only through the cache.
        shares_through_cache = bool(getattr(self._decoder.config, "num_kv_shared_layers", 0)) and (
            "shared_kv_states" not in inspect.signature(type(self._layers[0]).forward).parameters
        )
        try:
            self._network(input_ids=window, use_cache=shares_through_cache)
        except _DecoderReturned as returned:
            return returned.args[0]
        except TrtkitError:
            raise
        except (AttributeError, RuntimeError, TypeError, ValueError, IndexError) as error:
            raise TrtkitError(
                f"transformers cannot run {self._name} on text alone: {type(error).__name__}: {error}"
            ) from error
        raise TrtkitError(f"{self._name} does not call its decoder, {self.outline.decoder}, as a module.")

    def _pause(self, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = getcurrent()
        if current.parent is not None and current in self._passes:  # and so not a rehearsal
            current.parent.switch(_LayerCall(index, args, kwargs))
        return forward(*args, **kwargs)

    def _advance(self) -> None:
        observer, self._observer, self._calls = self._observer, None, []
        with torch.no_grad(), self._observed(observer):
            results = [forward_pass.switch() for forward_pass in self._passes]
        layers = {result.layer if isinstance(result, _LayerCall) else None for result in results}
        if len(layers) > 1:
            raise TrtkitError(f"{self._name} chooses its layers by the text, so it cannot be run a layer at a time.")
        if None in layers:
            self._outputs = results
        else:
            self._calls = results

    def _observed(self, observer: InputObserver | None) -> AbstractContextManager[Any]:
        if observer is None:
            return nullcontext()
        matrices = self.outline.matrices
        return MatrixInputs(
            ((matrices[name], x) for name, x in self._paged.loaded.items() if name in matrices), observer
        )

    def _abandon(self) -> None:
        with torch.no_grad():
            for forward_pass in self._passes:
                if forward_pass:  # started, and not finished
                    forward_pass.throw()
        self._passes, self._calls, self._observer = [], [], None
        self._paged.drop()


def _end_pass(module: Any, args: Any, output: Any) -> None:
    raise _DecoderReturned(output)
