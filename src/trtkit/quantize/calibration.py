"""The scales of FP8 activations and of an 8-bit KV cache: ModelOpt's max calibration, a layer at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.measure.ablation import native_engine
from trtkit.measure.corpus import Windows, model_file_windows, own_windows
from trtkit.measure.reference import KV_CACHE, Reference
from trtkit.model.recipe import Recipe
from trtkit.model.weights import by_layer
from trtkit.progress import counted
from trtkit.quantize.modelopt import Observer, calibrate_activations
from trtkit.runtime.loading import open_folder
from trtkit.storage.engine_folder import choose_limits
from trtkit.storage.output import scratch_beside

WINDOWS = 32
WINDOW_LENGTH = 256


def calibrate_on_text(
    model: Model, recipe: Recipe, text: str | Path | None, output: str | Path
) -> tuple[Recipe, dict[str, float]]:
    with scratch_beside(output) as scratch:
        windows = calibration_windows(model, text, scratch)
    return calibrate(model, recipe, windows)


def calibrate(model: Model, recipe: Recipe, windows: Windows) -> tuple[Recipe, dict[str, float]]:
    """The recipe with its KV cache's scales, and the input scales by weight, from the unquantized model.

    A stack of experts has one scale, over all the tokens that were routed to any of them.
    """
    reference = Reference(model)
    reference.start(windows)
    scales: dict[str, float] = {}
    kv_scales = []
    layers = by_layer(model.weights.values())
    for layer, weights in counted(layers.items(), "Calibrating", len(layers)):
        formats = recipe.formats_of(weights, model.manifest.dtype)
        dtypes: dict[str, str] = {name: x.activations for name, x in formats.items() if x.quantizes_activations}
        if recipe.kv_cache.quantized:
            dtypes[KV_CACHE] = recipe.kv_cache.dtype
        scales |= calibrate_activations(dtypes, partial(_show_inputs, reference, layer))
        if unseen := [name for name in dtypes if name not in scales]:
            raise TrtkitError(
                f"In layer {layer}, {unseen[0]} got no input but zeros from the calibration text, so it has no scale. "
                "Give other --text, or use plain --quant int8 or fp8."
            )
        if recipe.kv_cache.quantized:
            kv_scales.append(scales.pop(KV_CACHE))
    return replace(recipe, kv_cache=replace(recipe.kv_cache, scales=tuple(kv_scales))), scales


def window_length(model: Model) -> int:
    return min(WINDOW_LENGTH, choose_limits(model.manifest.spec).max_seq_len)


def calibration_windows(model: Model, text: str | Path | None, scratch: Path) -> Windows:
    if text is not None:
        # The first token of a prompt often has by far the largest activations.
        return model_file_windows(model, Path(text), scratch, WINDOWS, window_length(model), special_tokens=True)
    with open_folder(native_engine(model, scratch / "engine").folder, max_batch_size=WINDOWS) as loaded:
        return own_windows(loaded.engine, loaded.tokenizer, WINDOWS, window_length(model))


def _show_inputs(reference: Reference, layer: int, observer: Observer) -> None:
    def observe(name: str, matrix: int, rows: torch.Tensor) -> None:
        if not rows.sum().isfinite():
            raise TrtkitError(
                f"The input of {name} holds NaN or infinite values, so the weights before it are damaged. "
                "Download the model again, or use an earlier save."
            )
        observer(name, rows)

    reference.run_layer(layer, observe)
