"""The two ways to find what each part costs, and to quantize to a recipe: with gradients, and without."""

from __future__ import annotations

import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from trtkit.convert.model import Model, open_model
from trtkit.convert.write import write_checkpoint
from trtkit.measure.ablation import Ablation, native_engine
from trtkit.model.recipe import Recipe
from trtkit.progress import counted
from trtkit.quantize import calibration
from trtkit.quantize.modelopt import quantizer_for
from trtkit.quantize.tuning.allocation import Costs, ladder
from trtkit.quantize.tuning.data import Texts
from trtkit.quantize.tuning.matrices import fused_matrices
from trtkit.quantize.tuning.rotation import rotated, should_rotate
from trtkit.quantize.tuning.sensitivity import expected_costs, measure_curvatures
from trtkit.quantize.tuning.sweep import Sweep
from trtkit.quantize.tuning.tuned_weights import TunedWeights
from trtkit.runtime.device import choose_device
from trtkit.storage.source import locate

_ABLATION_WINDOWS, _ABLATION_LENGTH = 4, 128


class Quantized(NamedTuple):
    model: Model
    kl: NDArray[Any]  # on the held-out text, as [windows, positions]


class Method(Protocol):
    def costs(self) -> Costs: ...

    def quantize(self, recipe: Recipe, folder: Path) -> Quantized:
        """The weights are held in `folder`, where an interrupted call may have left some."""


class WithGradients:
    def __init__(self, model: Model, recipe: Recipe, texts: Texts, kept: Path, scratch: Path) -> None:
        """What goes into the folder `kept` outlives an interruption."""
        self._recipe, self._texts, self._curvatures = recipe, texts, kept / "curvatures"
        self._is_rotated, self._device = should_rotate(model, recipe), choose_device("auto")
        self._model = rotated(model, kept / "rotated.safetensors") if self._is_rotated else model
        self._matrices = fused_matrices(self._model, recipe)
        measure_curvatures(self._model, self._matrices, texts.windows, self._curvatures, scratch, self._device)

    def costs(self) -> Costs:
        return expected_costs(self._model, self._recipe, self._matrices, self._curvatures)

    def quantize(self, recipe: Recipe, folder: Path) -> Quantized:
        recipe, input_scales = replace(recipe, tuned=True, rotated=self._is_rotated), dict[str, float]()
        if recipe.is_calibrated:
            windows = self._texts.windows[: calibration.WINDOWS]
            recipe, input_scales = calibration.calibrate(self._model, recipe, windows)
        tuned = TunedWeights(self._model, recipe, input_scales, folder)
        kl = Sweep(self._model, tuned, self._matrices, self._curvatures, self._device).run(*self._texts)
        return Quantized(tuned.model, kl)


class ByAblation:
    """For a family that only the native backend can run. The codes are the nearest, and each part is tried alone."""

    def __init__(self, model: Model, recipe: Recipe, texts: Texts, scratch: Path) -> None:
        self._model, self._recipe, self._texts, self._scratch = model, recipe, texts, scratch
        self._unquantized = native_engine(model, scratch / "unquantized")
        self._held_out = Ablation(self._unquantized, texts.held_out, scratch / "logits")

    def costs(self) -> Costs:
        engine = native_engine(self._nearest(self._recipe, self._scratch / "nearest"), self._scratch / "quantized")
        sample = [window[:_ABLATION_LENGTH] for window in self._texts.windows[:_ABLATION_WINDOWS]]
        ablation, parts, costs = Ablation(self._unquantized, sample), defaultdict(list), Costs()
        for weight in filter(self._recipe.covers, self._model.weights.values()):
            parts[weight.part_name].append(weight)
        for name, weights in counted(parts.items(), "Trying each part alone", len(parts)):
            kl, formats = ablation.kl(engine, [x.name for x in weights]).mean(), ladder(self._recipe, weights[0])
            # Each bit halves the error, and KL goes by its square.
            costs |= {(name, own): float(kl) / 4 ** (own.bits - formats[0].bits) for own in formats}
        return costs

    def quantize(self, recipe: Recipe, folder: Path) -> Quantized:
        model = self._nearest(recipe, folder)
        engine = native_engine(model, self._scratch / "trial")
        kl = self._held_out.kl(engine, engine.mapped_weights)
        shutil.rmtree(engine.folder)
        return Quantized(model, kl)

    def _nearest(self, recipe: Recipe, folder: Path) -> Model:
        windows = self._texts.windows[: calibration.WINDOWS]
        recipe, scales = calibration.calibrate(self._model, recipe, windows) if recipe.is_calibrated else (recipe, {})
        with quantizer_for(recipe, scales) as quantizer:
            return open_model(locate(write_checkpoint(self._model, folder, self._model.layout, "auto", quantizer)))
