"""The scales of FP8 or FP4 activations and of an 8-bit KV cache: ModelOpt's max calibration, a layer at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.measure.corpus import Windows, own_windows
from trtkit.measure.own_text import text_writer
from trtkit.measure.reference import KV_CACHE, Reference
from trtkit.measure.text_file import model_file_windows
from trtkit.model.formats import FP32, NVFP4
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo
from trtkit.progress import counted, note
from trtkit.quantize.modelopt import Observer, calibrate_activations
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

    A part that text does not go through, such as a cross-attention layer's FFN, stays in floating point.
    """
    formats = {x: own for x in model.weights.values() if (own := recipe.quantized_format_of(x))}
    dtypes = {x: own.activations for x, own in formats.items() if own.quantizes_activations}
    reference, amax = Reference(model), _Amax(dtypes)
    for layer in counted(reference.layers(windows), "Calibrating", model.manifest.spec.layers):
        reference.observe(partial(amax.observe, layer))

    unreached = {weight.part_name for weight in dtypes if _scale_key(weight) not in amax.of_inputs}
    if unreached:
        note(f"Text does not go through {len(unreached)} parts, such as {min(unreached)}, so they stay as floats.")
        recipe = recipe.with_formats({weight: FP32 for weight in formats if weight.part_name in unreached})
    reached = [weight for weight in dtypes if weight.part_name not in unreached]
    if silent := next((weight for weight in reached if not amax.of_inputs[_scale_key(weight)]), None):
        raise _no_scale(silent.name)
    scales = _scales({_scale_key(x): (dtypes[x], amax.of_inputs[_scale_key(x)]) for x in reached})
    if recipe.kv_cache.quantized:
        kv_scales = _kv_scales(model, recipe.kv_cache.dtype, amax, reference.layers_with_cache(len(windows)))
        recipe = replace(recipe, kv_cache=replace(recipe.kv_cache, scales=kv_scales))
    return recipe, {weight.name: scales[_scale_key(weight)] for weight in reached}


def window_length(model: Model) -> int:
    return min(WINDOW_LENGTH, choose_limits(model.manifest.spec).max_seq_len)


def calibration_windows(model: Model, text: str | Path | None, scratch: Path) -> Windows:
    length = window_length(model)
    if text is not None:
        # The first token of a prompt often has by far the largest activations.
        return model_file_windows(model, Path(text), scratch, WINDOWS, length, special_tokens=True)
    with text_writer(model, scratch, WINDOWS, length) as writer:
        return own_windows(*writer, WINDOWS, length)


class _Amax:
    """The largest magnitudes, of those inputs that were seen at all."""

    def __init__(self, weights: Mapping[WeightInfo, str]) -> None:
        self._keys = {weight.name: _scale_key(weight) for weight in weights}
        self.of_inputs: dict[str, float] = {}
        self.of_caches: dict[int, float] = {}

    def observe(self, layer: int, name: str, matrix: int, rows: torch.Tensor) -> None:
        least, most = rows.aminmax()
        if not math.isfinite(amax := float(torch.maximum(-least, most))):
            raise TrtkitError(
                f"The input of {name} holds NaN or infinite values, so the weights before it are damaged. "
                "Download the model again, or use an earlier save."
            )
        if name == KV_CACHE:
            self.of_caches[layer] = max(amax, self.of_caches.get(layer, 0))
        elif key := self._keys.get(name):
            self.of_inputs[key] = max(amax, self.of_inputs.get(key, 0))


def _scale_key(weight: WeightInfo) -> str:
    """Fused matrices share a scale. So do a layer's routed experts, over the tokens that went to any of them."""
    return f"{weight.kind} in layer {weight.layer}" if weight.routed else weight.input_group


def _kv_scales(model: Model, dtype: str, amax: _Amax, attending: list[int]) -> tuple[float, ...]:
    """A layer without attention has no use for its scale, which is 1."""
    if (silent := next((layer for layer in attending if not amax.of_caches[layer]), None)) is not None:
        raise _no_scale(f"{KV_CACHE} of layer {silent}")
    scales = _scales({str(layer): (dtype, amax.of_caches[layer]) for layer in attending})
    return tuple(scales.get(str(layer), 1.0) for layer in range(model.manifest.spec.layers))


def _scales(seen: Mapping[str, tuple[str, float]]) -> dict[str, float]:
    """From the type and amax of each tensor. Max calibration finds in the amax alone what it would in the tensor."""

    def show(observer: Observer) -> None:
        for key, (_, amax) in seen.items():
            observer(key, torch.full((1, NVFP4.group_size), amax))

    return calibrate_activations({key: dtype for key, (dtype, _) in seen.items()}, show) if seen else {}


def _no_scale(name: str) -> TrtkitError:
    return TrtkitError(
        f"{name} got no input but zeros from the calibration text, so it has no scale. "
        "Give other --text, or use plain --quant int8 or fp8."
    )
