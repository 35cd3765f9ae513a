"""Quantization through ModelOpt."""

from __future__ import annotations

from pathlib import Path

from trtkit.convert.model import check_dtype, open_model
from trtkit.convert.write import write_checkpoint
from trtkit.errors import TrtkitError
from trtkit.model.output import check_output
from trtkit.model.recipe import Recipe
from trtkit.model.source import Source, locate
from trtkit.progress import progress

__all__ = ["quantize"]


def quantize(
    model: str | Path | Source,
    output: str | Path,
    *,
    quant: str = "int8",
    layers: str = "ffn",
    dtype: str = "auto",
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    lora: str | Path | None = None,
    text: str | Path | None = None,
) -> Path:
    """Writes a Hugging Face model or a float checkpoint as a quantized checkpoint, and returns the folder.

    `quant` is "int8" (a scale for each row), "fp8" (e4m3, a scale for each matrix) or "fp8-w8a8", which also rounds
    activations, by scales calibrated on the file `text` or else on text that the model writes. `layers` is "ffn", or
    "all" to add attention and the head. The other options are those of `convert`.
    """
    if quant == "none":
        raise TrtkitError("quantize takes int8, fp8 or fp8-w8a8. For a float checkpoint, use `trtkit convert`.")
    recipe = Recipe(quant, layers)
    if text is not None and not recipe.scales_inputs:
        raise TrtkitError(f"--text is for calibration, and {quant} needs none. Leave it out, or use --quant fp8-w8a8.")
    check_dtype(dtype)
    check_output(output)
    source = locate(model)
    check_output(output, source=source.folder)
    opened = open_model(source, lora)
    if opened.manifest.recipe.quant != "none":
        raise TrtkitError(
            f"{source.name} is already quantized ({opened.manifest.recipe}), and rounding twice loses accuracy. "
            f"Start from {opened.manifest.source} or a float checkpoint."
        )
    layout = opened.split(tp, pp, ep)
    with progress("Loading ModelOpt"):
        from trtkit.quantize.modelopt import quantizer_for
    input_scales = {}
    if recipe.scales_inputs:
        from trtkit.tune.calibration import find_input_scales  # runs the model, so it lies above this stage

        input_scales = find_input_scales(opened, recipe, text, output)
    with quantizer_for(recipe, input_scales) as quantizer:
        return write_checkpoint(opened, output, layout, dtype, quantizer)
