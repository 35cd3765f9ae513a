"""The input scales of `fp8-w8a8`: ModelOpt's max calibration over the unquantized model, a layer at a time."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.ablation import native_engine
from trtkit.measure.reference import Reference
from trtkit.measure.text import Windows, model_file_windows, own_windows
from trtkit.model.engine import choose_limits
from trtkit.model.output import scratch_beside
from trtkit.model.recipe import Recipe
from trtkit.model.weights import layer_weights
from trtkit.progress import counted
from trtkit.quantize.modelopt import Observer, calibrate_inputs

WINDOWS = 32
WINDOW_LENGTH = 256


def find_input_scales(model: Model, recipe: Recipe, text: str | Path | None, output: str | Path) -> dict[str, float]:
    with scratch_beside(output) as scratch:
        windows = calibration_windows(model, text, scratch)
    return input_scales(model, recipe, windows)


def input_scales(model: Model, recipe: Recipe, windows: Windows) -> dict[str, float]:
    """By weight. A stack of experts has one scale, over all the tokens that were routed to any of them."""
    reference = Reference(model)
    reference.start(windows)
    scales: dict[str, float] = {}
    for layer in counted(range(reference.spec.layers), "Calibrating", reference.spec.layers):
        names = [weight.name for weight in layer_weights(reference.spec, layer) if recipe.scales_input_of(weight)]
        scales |= calibrate_inputs(names, partial(_show_inputs, reference, layer))
        if unseen := [name for name in names if name not in scales]:
            raise TrtkitError(
                f"{unseen[0]} got no input but zeros from the calibration text, so it has no scale. "
                "Give other --text, or use --quant int8 or fp8."
            )
    return scales


def window_length(model: Model) -> int:
    return min(WINDOW_LENGTH, choose_limits(model.manifest.spec).max_seq_len)


def calibration_windows(model: Model, text: str | Path | None, scratch: Path) -> Windows:
    if text is not None:
        # The first token of a prompt often has by far the largest activations.
        return model_file_windows(model, Path(text), scratch, WINDOWS, window_length(model), special_tokens=True)
    with LLM(native_engine(model, scratch / "engine").folder, max_batch_size=WINDOWS) as llm:
        return own_windows(llm, WINDOWS, window_length(model))


def _show_inputs(reference: Reference, layer: int, observer: Observer) -> None:
    def observe(name: str, matrix: int, rows: torch.Tensor) -> None:
        if not rows.sum().isfinite():
            raise TrtkitError(
                f"The input of {name} holds NaN or infinite values, so the weights before it are damaged. "
                "Download the model again, or use an earlier save."
            )
        observer(name, rows)

    reference.run_layer(layer, observe)
