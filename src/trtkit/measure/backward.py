"""A backward pass a layer at a time: activation checkpointing, with each layer's inputs kept on disk.

Autograd follows only what the model does between its layers. Each layer is cut out of that graph, and is run again on
the way back. What layers pass each other inside containers, such as shared KV, counts as constant.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from trtkit.measure.layer_runner import LayerCall, LayerRunner
from trtkit.measure.taps import Taps
from trtkit.progress import counted

_Key = int | str  # an argument's position or keyword


@dataclass
class _Visit:
    """One window's pass through one layer."""

    call: LayerCall  # without the arguments that are in `file`
    file: Path
    edges: dict[_Key, GradientEdge]  # where the gradients of those arguments go
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)  # by position among the layer's outputs

    def receive(self, position: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.gradients[position] = self.gradients[position] + gradient if position in self.gradients else gradient


class Backward:
    """The loss is the NLL of tokens sampled from the model's own predictions, so squared gradients give its Fisher."""

    def __init__(self, runner: LayerRunner, scratch: Path) -> None:
        self._runner, self._scratch = runner, scratch
        self._steps: list[list[_Visit]] = []  # for each layer that ran, a visit for each window
        self._anchor = torch.zeros((), requires_grad=True)  # adding it gives a tensor a node that keeps no values

    def forward(self, windows: Sequence[Sequence[int]], seed: int) -> None:
        runner, generator = self._runner, torch.Generator().manual_seed(seed)
        layers = runner.layers(windows, tracks_gradients=True)
        for _ in counted(layers, "Running the model forwards", len(runner.outline.layers)):
            self._steps.append([])
            runner.run(instead=self._cut_out)
        with runner.explained("backwards"):
            for blocks in counted(runner.logit_tensors(), "Sampling from its predictions", len(windows)):
                for logits in blocks:
                    logits.backward(_sampled_nll_gradient(logits.detach(), generator), retain_graph=True)
        runner.release()

    def layers(self) -> Generator[int, None, None]:
        """The last first, each once it is loaded. `run` must be exhausted for each."""
        try:
            while self._steps:
                self._runner.load(layer := self._steps[-1][0].call.layer)
                yield layer
                self._steps.pop()
        finally:
            for visit in (visit for step in self._steps for visit in step):
                visit.file.unlink(missing_ok=True)
            self._runner.release()

    def run(self, taps: Taps) -> Iterator[int]:
        """Takes each window back through the current layer, and then yields its index."""
        for visit in self._steps[-1]:
            with torch.enable_grad(), self._runner.explained("backwards"):
                self._back_through(visit, taps)
            yield visit.call.window

    def _cut_out(self, call: LayerCall) -> Any:
        moving = {key: x for key, x in _arguments(call).items() if x is call.hidden_states or _has_gradient(x)}
        file = self._scratch / f"layer-inputs-{len(self._steps)}-{call.window}.pt"
        with file.open("wb") as stored:
            torch.save({key: x.detach() for key, x in moving.items()}, stored)
        edges = {key: get_gradient_edge(x) for key, x in moving.items() if x.requires_grad}
        visit = _Visit(_with_arguments(call, dict.fromkeys(moving)), file, edges)
        self._steps[-1].append(visit)
        with torch.no_grad():
            output = call.run()
        outputs = _as_list(output)
        for position, tensor in enumerate(outputs):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                outputs[position] = tensor.detach() + self._anchor
                outputs[position].register_hook(partial(visit.receive, position))
        return type(output)(outputs) if isinstance(output, (tuple, list)) else outputs[0]

    def _back_through(self, visit: _Visit, taps: Taps) -> None:
        leaves = {key: x.requires_grad_() for key, x in torch.load(visit.file, weights_only=True).items()}
        visit.file.unlink()
        with self._runner.tapped(taps):
            # Copies, as a layer may add to its input in place.
            outputs = _as_list(_with_arguments(visit.call, {key: x.clone() for key, x in leaves.items()}).run())
        reached = [position for position in visit.gradients if outputs[position].requires_grad]
        if reached:
            torch.autograd.backward([outputs[x] for x in reached], [visit.gradients[x] for x in reached])
        visit.gradients.clear()
        onward = {key: leaves[key].grad for key in visit.edges if leaves[key].grad is not None}
        if onward:
            torch.autograd.backward([visit.edges[key] for key in onward], list(onward.values()), retain_graph=True)


def _sampled_nll_gradient(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    probabilities = logits.softmax(-1)
    cumulative = probabilities.cumsum(-1)
    # Several times as fast as `torch.multinomial`.
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, draws).clamp_(max=logits.shape[1] - 1)
    return probabilities.scatter_(1, tokens, probabilities.gather(1, tokens) - 1)


def _has_gradient(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and argument.requires_grad


def _as_list(output: Any) -> list[Any]:
    return list(output) if isinstance(output, (tuple, list)) else [output]


def _arguments(call: LayerCall) -> dict[_Key, Any]:
    return dict([*enumerate(call.args), *call.kwargs.items()])


def _with_arguments(call: LayerCall, others: dict[_Key, Any]) -> LayerCall:
    args = tuple(others.get(position, x) for position, x in enumerate(call.args))
    return replace(call, args=args, kwargs={key: others.get(key, x) for key, x in call.kwargs.items()})
