"""The forward pass that rounds each layer. The source and the model as quantized so far run side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.convert.model import Model
from trtkit.measure.corpus import Windows
from trtkit.measure.divergence import kl_divergence
from trtkit.measure.reference import Reference
from trtkit.progress import counted, progress
from trtkit.quantize.tuning.curvature import Curvature
from trtkit.quantize.tuning.drift import InputDrift
from trtkit.quantize.tuning.matrices import FusedMatrix, read_matrix
from trtkit.quantize.tuning.rounding import Rounder
from trtkit.quantize.tuning.tuned_weights import Rows, TunedWeights

_Inputs = dict[str, torch.Tensor]  # by weight


class _AllHeard(Exception):
    """Ends a run that has shown every input that was wanted."""


class Sweep:
    """Fills `tuned` with whatever it lacks. `curvatures` is the folder that `measure_curvatures` filled."""

    def __init__(
        self, source: Model, tuned: TunedWeights, matrices: Sequence[FusedMatrix], curvatures: Path, device: str
    ) -> None:
        self._source, self._tuned, self._curvatures = source, tuned, curvatures
        self._manifest = tuned.model.manifest
        self._matrices = [fused for fused in matrices if self._manifest.recipe.covers(fused.first)]
        self._exact = Reference(source, device=device)
        self._drifted = Reference(tuned.model, self._manifest.recipe.kv_cache, device)

    def run(self, windows: Windows, held_out: Windows) -> NDArray[Any]:
        """Returns the KL on the held-out windows, as [windows, positions]."""
        layers = zip(*(x.layers(windows + held_out) for x in (self._exact, self._drifted)), strict=True)
        for layer, _ in counted(layers, "Choosing the codes", self._manifest.spec.layers):
            if matrices := [fused for fused in self._unrounded() if fused.first.layer == layer]:
                self._store(f"layer-{layer}", matrices, self._layer_drifts(matrices, len(windows)))
                self._drifted.borrow(self._tuned.model, {x.name for fused in matrices for x in fused.weights})
        if unreached := [fused for fused in self._unrounded() if fused.first.role != "head"]:
            self._store("unreached", unreached, {})
        for head in self._unrounded():
            with progress("Choosing the head's codes"):
                self._tuned.store("head", head.weights, self._head_rows(head, len(windows)))
        return self._held_out_kl(len(windows))

    def _unrounded(self) -> list[FusedMatrix]:
        return [fused for fused in self._matrices if not self._tuned.has(fused.first)]

    def _layer_drifts(self, matrices: Sequence[FusedMatrix], windows: int) -> dict[str, InputDrift]:
        """Of the matrices that read the residual stream. An expert's tokens differ between the two models."""
        names = {x.first.name for x in matrices if not (x.first.row_parallel or x.first.routed)}
        drifts: dict[str, InputDrift] = {}
        for window in range(windows if names else 0):
            _add(drifts, *self._layer_inputs(names, window), 2 * window // windows)
        return drifts

    def _layer_inputs(self, names: set[str], window: int) -> tuple[_Inputs, _Inputs]:
        """In the unquantized model, which goes on through the layer, and in the other, which only looks ahead."""
        exact: _Inputs = {}
        drifted: _Inputs = {}

        def keep(inputs: _Inputs, name: str, matrix: int, rows: torch.Tensor) -> None:
            if name in names:
                inputs.setdefault(name, rows.clone())
            if inputs is drifted and len(drifted) == len(exact):
                raise _AllHeard

        self._exact.observe(partial(keep, exact))
        self._exact.advance([window])
        with suppress(_AllHeard):
            list(self._drifted.rehearse(partial(keep, drifted), [window]))
        return exact, drifted

    def _store(self, label: str, matrices: Sequence[FusedMatrix], drifts: dict[str, InputDrift]) -> None:
        runs = (run for fused in matrices for run in self._rows(fused, drifts.get(fused.first.name)))
        self._tuned.store(label, {weight: None for fused in matrices for weight in fused.weights}, runs)

    def _rows(self, fused: FusedMatrix, drift: InputDrift | None) -> Iterator[Rows]:
        values, file = fused.read(self._source), fused.file_in(self._curvatures)
        curvature = Curvature.load(file) if file.exists() else Curvature(torch.eye(values.shape[1]))
        if drift:
            values += values @ drift.correction()
        rounded, start = self._rounder(fused, curvature.inputs).round(values, curvature.outputs), 0
        for weight, height in zip(fused.weights, fused.heights, strict=True):
            yield weight, fused.matrix * height, rounded.select(slice(start, start + height))
            start += height

    def _head_rows(self, head: FusedMatrix, windows: int) -> Iterator[Rows]:
        """By GPTQ, a run of rows at a time."""
        drifts: dict[str, InputDrift] = {}
        exact, drifted = (_head_inputs(reference, windows) for reference in (self._exact, self._drifted))
        for window, pair in enumerate(zip(exact, drifted, strict=True)):
            _add(drifts, *pair, 2 * window // windows)
        [drift] = drifts.values()
        rounder, correction = self._rounder(head, drift.moment.damped()), drift.correction()
        for rows in head.first.row_runs():
            values = read_matrix(self._source, head.first, rows=rows)
            yield head.first, rows.start, rounder.round(values + values @ correction)

    def _rounder(self, fused: FusedMatrix, input_moment: torch.Tensor) -> Rounder:
        return Rounder(self._manifest.recipe.format_of(fused.first, self._manifest.dtype), input_moment, fused.amax)

    def _held_out_kl(self, first: int) -> NDArray[Any]:
        with progress("Measuring on held-out text"):
            pairs = enumerate(zip(self._exact.logits(), self._drifted.logits(), strict=True))
            held_out = (pair for window, pair in pairs if window >= first)
            return np.stack([np.concatenate(list(map(kl_divergence, *pair))) for pair in held_out])


def _head_inputs(reference: Reference, windows: int) -> Iterator[_Inputs]:
    """For each window, without computing its logits."""

    def observe(name: str, matrix: int, rows: torch.Tensor) -> None:
        raise _AllHeard(rows.clone())

    with closing(reference.logits(observe)) as logits:
        for _, blocks in zip(range(windows), logits, strict=False):
            try:
                next(blocks)
            except _AllHeard as heard:
                yield {"head": heard.args[0]}


def _add(drifts: dict[str, InputDrift], exact: _Inputs, drifted: _Inputs, half: int) -> None:
    for name, rows in drifted.items():
        if rows.shape == exact[name].shape:
            if name not in drifts:
                drifts[name] = InputDrift(rows.shape[1], rows.device)
            drifts[name].add(exact[name], rows, half)
