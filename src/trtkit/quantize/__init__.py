"""Quantization through ModelOpt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtkit.convert import as_checkpoint
from trtkit.convert.model import Adapters, check_dtype, open_model
from trtkit.convert.trtllm_config import quant_algo
from trtkit.convert.write import write_checkpoint
from trtkit.errors import TrtkitError
from trtkit.model.formats import quantized_formats
from trtkit.model.kv_format import KvFormat
from trtkit.model.recipe import DEFAULT_LAYERS, DEFAULT_QUANT, Recipe
from trtkit.progress import progress
from trtkit.storage.output import check_output, scratch_beside
from trtkit.storage.source import Source, locate, stored_recipe

__all__ = ["checkpoint_for", "quantize"]


def quantize(
    model: str | Path | Source,
    output: str | Path,
    *,
    quant: str = DEFAULT_QUANT,
    layers: str = DEFAULT_LAYERS,
    kv_cache: str = "auto",
    dtype: str = "auto",
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    lora: Adapters = None,
    text: str | Path | None = None,
    tune: bool = False,
    max_kl: float | None = None,
) -> Path:
    """Writes a Hugging Face model or a float checkpoint as a quantized checkpoint, and returns the folder.

    `quant` is "int8" (a scale for each row), "fp8" (e4m3, a scale for each matrix) or "fp8-w8a8", which also rounds
    activations, by scales calibrated on the file `text` or else on text that the model writes. `layers` is "ffn", or
    "all" to add attention and the head. `kv_cache` "int8" or "fp8" calibrates a scale for each layer's KV cache, on
    the same text. The other options are those of `convert`.

    `tune` calibrates the codes on such text, and keeps the few most sensitive parts as floats. `max_kl` does the same,
    keeps as few as meet that limit on held-out text, and raises `AccuracyError` if none do.
    """
    recipe = Recipe(quant, layers, kv_cache=KvFormat(kv_cache))
    if (weight_format := recipe.format) is None:
        *others, last = quantized_formats()
        raise TrtkitError(
            f"quantize takes {', '.join(others)} or {last}. For a float checkpoint, use `trtkit convert`."
        )
    quant_algo(weight_format)  # refuses a format that no checkpoint can hold
    tune = tune or max_kl is not None
    if text is not None and not (tune or recipe.is_calibrated):
        raise TrtkitError(f"--text is for calibration, and plain {quant} needs none. Leave it out, or add --tune.")
    check_dtype(dtype)
    check_output(output)
    source = locate(model)
    check_output(output, source=source.folder)
    opened = open_model(source, lora)
    if opened.manifest.recipe.format:
        raise TrtkitError(
            f"{source.name} is already quantized ({opened.manifest.recipe}), and rounding twice loses accuracy. "
            f"Start from {opened.manifest.source} or a float checkpoint."
        )
    if recipe.kv_cache.quantized and any(layer.mixer.mla for layer in opened.manifest.spec.layer_specs):
        raise TrtkitError(
            "Only the native backend has an 8-bit KV cache for MLA, and it needs no calibration. "
            "Give --kv-cache to `run` or `serve` instead."
        )
    layout = opened.split(tp, pp, ep)
    opened = opened.for_writing(dtype)
    with progress("Loading ModelOpt"):
        from trtkit.quantize.modelopt import modelopt_format, quantizer_for
    modelopt_format(weight_format)  # refuses one that has no quantizer
    # Tuning and calibration run the model, and only they pay for importing transformers and the runtime.
    if tune:
        from trtkit.quantize.search import tune_checkpoint

        return tune_checkpoint(opened, recipe, output, layout, text, max_kl)
    input_scales: dict[str, float] = {}
    if recipe.is_calibrated:
        from trtkit.quantize.calibration import calibrate_on_text

        recipe, input_scales = calibrate_on_text(opened, recipe, text, output)
    with quantizer_for(recipe, input_scales) as quantizer:
        return write_checkpoint(opened, output, layout, dtype, quantizer)


@contextmanager
def checkpoint_for(
    model: str | Path | Source, recipe: Recipe, *, beside: str | Path, dtype: str = "auto"
) -> Iterator[Path]:
    """`as_checkpoint`, but a model that does not have `recipe` yet is quantized to it. See `chosen_recipe`."""
    source = locate(model)
    if recipe == (stored_recipe(source) or Recipe()):
        with as_checkpoint(source, beside=beside, dtype=dtype) as folder:
            yield folder
        return
    with scratch_beside(beside) as scratch:
        yield quantize(
            source,
            scratch / "checkpoint",
            quant=recipe.quant,
            layers=recipe.layers,
            kv_cache=recipe.kv_cache.dtype,
            dtype=dtype,
        )
