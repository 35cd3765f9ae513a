"""Runs many windows through any decoder, a layer at a time, so that memory holds one layer's weights.

Each window has its own call of transformers' forward pass, in a greenlet that pauses before every layer. Whatever a
model passes between layers (shared KV, per-layer embeddings, several residual streams) stays in that call's frames.
Names here are those of transformers' parameters. `Reference` translates them to a `Model`'s.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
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
from trtkit.measure.taps import NO_TAPS, Taps, tapped

_LOGIT_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class LayerCall:
    """The call of a layer before which a window's pass has paused."""

    window: int
    layer: int
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    @property
    def hidden_states(self) -> torch.Tensor:
        return next(x for x in (*self.args, self.kwargs.get("hidden_states")) if isinstance(x, torch.Tensor))


class _DecoderReturned(Exception):
    """Ends a forward pass before the head, with the decoder's output as its argument."""


class LayerRunner:
    """Iterate over `layers(windows)` to its end, and then over `logits()` if they are wanted."""

    def __init__(self, weights: TreeWeights, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
        self.outline = weights.outline
        self._name = weights.name
        self._paged = PagedNetwork(weights, dtype, device)
        self.network = self._paged.network
        self._decoder = self.network.get_submodule(self.outline.decoder)
        self._layers = [self.network.get_submodule(path) for path in self.outline.layers]
        self._windows: list[torch.Tensor] = []
        self._passes: dict[greenlet, int] = {}  # with the index of each one's window
        self._results: list[Any] = []  # for each window its next `LayerCall`, and at last what the decoder returned
        self._waiting: dict[int, greenlet] = {}  # the windows for which the current layer has not run yet
        self._tracks_gradients = False

    @property
    def calls(self) -> list[LayerCall]:
        """Of the current layer, for the windows that have not run through it."""
        return [self._results[window] for window in self._waiting]

    def layers(self, windows: Sequence[Sequence[int]], *, tracks_gradients: bool = False) -> Generator[int, None, None]:
        """Yields each layer's index once it is loaded, and runs it when the next is asked for, unless `run` has.

        The order is the model's own: a looped model repeats layers, and text skips cross-attention.
        """
        self._windows = [torch.tensor([list(window)], device=self._paged.device) for window in windows]
        self._tracks_gradients = tracks_gradients
        self._passes = {greenlet(partial(self._forward, x)): index for index, x in enumerate(self._windows)}
        with ExitStack() as stack:
            stack.callback(self._abandon)
            for index, layer in enumerate(self._layers):
                stack.enter_context(mock.patch.object(layer, "forward", partial(self._pause, index, layer.forward)))
            stack.enter_context(self._decoder.register_forward_hook(_end_pass))
            with torch.set_grad_enabled(tracks_gradients):
                self._results = [forward_pass.switch() for forward_pass in self._passes]
            while (current := self._next_layer()) is not None:
                self._waiting = {index: forward_pass for forward_pass, index in self._passes.items()}
                self.load(current)
                yield current
                self.run()

    def load(self, layer: int) -> None:
        """Reads its weights anew, and drops all others."""
        self._paged.drop()
        self._paged.load(self.outline.layers[layer])

    def run(
        self,
        taps: Taps = NO_TAPS,
        windows: Iterable[int] | None = None,
        instead: Callable[[LayerCall], Any] = LayerCall.run,
    ) -> None:
        """Runs the current layer for some windows, or all that are left. `instead` stands in for the layer."""
        with torch.set_grad_enabled(self._tracks_gradients), self.tapped(taps):
            for window in list(self._waiting if windows is None else windows):
                self._results[window] = self._waiting.pop(window).switch(instead)

    def rehearse(self, taps: Taps = NO_TAPS, windows: Iterable[int] | None = None) -> Iterator[torch.Tensor]:
        """Runs the current layer on a copy of each window's inputs, and yields its hidden states. Nothing advances."""
        for call in self.calls if windows is None else (self._results[window] for window in windows):
            args, kwargs = copy.deepcopy((call.args, call.kwargs))
            with torch.no_grad(), self.tapped(taps):
                output = replace(call, args=args, kwargs=kwargs).run()
            yield output[0] if isinstance(output, (tuple, list)) else output

    def matrix(self, name: str, expert: int = 0) -> torch.Tensor:
        """A view of a parameter as [out, in]. What is written to it holds until the next layer is loaded."""
        tensor = self._paged.tensor(name)
        tensor = tensor[expert] if tensor.ndim == 3 else tensor
        return tensor.T if self.outline.matrices[name].transposed else tensor

    def logits(self, taps: Taps = NO_TAPS) -> Generator[Iterator[NDArray[np.float32]], None, None]:
        """For each window in turn, [positions, vocabulary] in blocks of positions. A long one's are many gigabytes."""
        for blocks in self.logit_tensors(taps):
            yield (block.cpu().numpy() for block in blocks)

    def logit_tensors(self, taps: Taps = NO_TAPS) -> Generator[Iterator[torch.Tensor], None, None]:
        step = max(_LOGIT_ELEMENTS // self.outline.vocab_size, 1)
        try:
            self._paged.tensor(self.outline.head)
            for window, output in zip(self._windows, self._results, strict=True):
                starts = range(0, window.shape[1], step)
                yield map(partial(self._head, window, output, taps), (slice(at, at + step) for at in starts))
        finally:
            self._paged.drop()

    def release(self) -> None:
        """Frees the last hidden states, and any weights."""
        self._windows, self._results = [], []
        self._paged.drop()

    def tapped(self, taps: Taps) -> AbstractContextManager[None]:
        matrices = self.outline.matrices
        loaded = ((matrices[name], x) for name, x in self._paged.loaded.items() if name in matrices)
        return tapped(self.network, loaded, taps)

    @contextmanager
    def explained(self, attempt: str) -> Iterator[None]:
        """A model's code may raise anything."""
        try:
            yield
        except (AttributeError, RuntimeError, TypeError, ValueError, IndexError) as error:
            if isinstance(error, TrtkitError):
                raise
            raise TrtkitError(
                f"transformers cannot run {self._name} {attempt}: {type(error).__name__}: {error}"
            ) from error

    def _head(self, window: torch.Tensor, output: Any, taps: Taps, positions: slice) -> torch.Tensor:
        """The model's own forward pass around the decoder, as it may scale or cap the logits."""
        head = self.network.get_submodule(self.outline.head.removesuffix(".weight"))
        with (
            torch.set_grad_enabled(self._tracks_gradients),
            mock.patch.object(self._decoder, "forward", lambda *_, **__: copy.copy(output)),
            head.register_forward_pre_hook(lambda _, args: (args[0][..., positions, :], *args[1:])),
            self.tapped(taps),
        ):
            logits: torch.Tensor = self.network(input_ids=window, use_cache=False).logits[0].float()
        return logits

    def _forward(self, window: torch.Tensor) -> Any:
        # Some releases of transformers pass shared KV from layer to layer only through the cache.
        shares_through_cache = bool(getattr(self._decoder.config, "num_kv_shared_layers", 0)) and (
            "shared_kv_states" not in inspect.signature(type(self._layers[0]).forward).parameters
        )
        try:
            with self.explained("on text alone"):
                self.network(input_ids=window, use_cache=shares_through_cache)
        except _DecoderReturned as returned:
            return returned.args[0]
        raise TrtkitError(f"{self._name} does not call its decoder, {self.outline.decoder}, as a module.")

    def _pause(self, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = getcurrent()
        if current.parent is None or current not in self._passes:  # a layer that another calls in a rehearsal
            return forward(*args, **kwargs)
        call = LayerCall(self._passes[current], index, forward, args, kwargs)
        return current.parent.switch(call)(call)

    def _next_layer(self) -> int | None:
        layers = {result.layer if isinstance(result, LayerCall) else None for result in self._results}
        if len(layers) > 1:
            raise TrtkitError(f"{self._name} chooses its layers by the text, so it cannot be run a layer at a time.")
        return layers.pop()

    def _abandon(self) -> None:
        with torch.no_grad():
            for forward_pass in self._passes:
                if forward_pass:  # started, and not finished
                    forward_pass.throw()
        self._passes, self._waiting = {}, {}
        self._paged.drop()


def _end_pass(module: Any, args: Any, output: Any) -> None:
    raise _DecoderReturned(output)
