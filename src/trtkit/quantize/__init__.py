"""Weight-only quantization through ModelOpt."""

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
) -> Path:
    """Writes a Hugging Face model or a float checkpoint as a quantized checkpoint, and returns the folder.

    `quant` is "int8" (a scale for each row) or "fp8" (e4m3, a scale for each matrix). `layers` is "ffn", or "all" to
    add attention and the head. The other options are those of `convert`.
    """
    if quant == "none":
        raise TrtkitError("quantize takes int8 or fp8. For a float checkpoint, use `trtkit convert`.")
    recipe = Recipe(quant, layers)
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
    with quantizer_for(recipe) as quantizer:
        return write_checkpoint(opened, output, layout, dtype, quantizer)
