"""Quantization through ModelOpt."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from trtkit.build.recipes import stored_recipe
from trtkit.convert import as_checkpoint
from trtkit.convert.fallback import stored_family
from trtkit.convert.model import Adapters, Model, check_dtype, open_model
from trtkit.convert.module_tree.weight_infos import unclassified
from trtkit.convert.write import write_checkpoint
from trtkit.errors import TrtkitError
from trtkit.model.formats import INT8, quantized_formats
from trtkit.model.kv_format import KvFormat
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import DEFAULT_LAYERS, DEFAULT_QUANT, Recipe
from trtkit.model.tree_spec import TreeSpec
from trtkit.progress import note, progress
from trtkit.storage.output import check_output, scratch_beside
from trtkit.storage.source import Source, locate

__all__ = ["checkpoint_for", "quantize"]


class NothingToQuantizeError(TrtkitError):
    """The recipe covers no matrix of a model that was opened through its module tree."""


def quantize(
    model: str | Path | Source,
    output: str | Path,
    *,
    quant: str = DEFAULT_QUANT,
    layers: str = DEFAULT_LAYERS,
    group_size: int | None = None,
    kv_cache: str = "auto",
    dtype: str = "auto",
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    lora: Adapters = None,
    text: str | Path | None = None,
    tune: bool = False,
    bits: float | None = None,
    max_kl: float | None = None,
) -> Path:
    """Writes a Hugging Face model or a float checkpoint as a quantized checkpoint, and returns the folder.

    `quant` is "int8" (a scale for each row), "fp8" (e4m3, a scale for each matrix), "int4" (a scale for each
    `group_size` columns) or "nvfp4". "fp8-w8a8" and "nvfp4-w4a4" also round activations, by scales calibrated on the
    file `text` or else on text that the model writes. `layers` is "ffn", or "all" to add attention, recurrent mixers
    and, in TensorRT-LLM's layout, the head. `kv_cache` "int8" or "fp8" calibrates a scale for each layer's KV cache, on
    the same text. The other options are those of `convert`. Where another tool has quantized only the FFN, "int8" with
    "all" keeps those codes and rounds the rest.

    `tune` chooses the codes on such text, and gives the most sensitive parts 8 or 16 bits, for 1/15 more bytes. `bits`
    does the same for that mean size. `max_kl` finds the smallest size that meets the limit on held-out text, and raises
    `AccuracyError` if none does.
    """
    recipe = Recipe(quant, layers, kv_cache=KvFormat(kv_cache), group_size=group_size)
    if (weight_format := recipe.format) is None:
        *others, last = quantized_formats()
        raise TrtkitError(
            f"quantize takes {', '.join(others)} or {last}. For a float checkpoint, use `trtkit convert`."
        )
    tune = tune or bits is not None or max_kl is not None
    if text is not None and not (tune or recipe.is_calibrated):
        raise TrtkitError(f"--text is for calibration, and plain {quant} needs none. Leave it out, or add --tune.")
    check_dtype(dtype)
    check_output(output)
    source = locate(model)
    check_output(output, source=source.folder)
    opened = open_model(source, lora)
    if (own := opened.manifest.recipe).format:
        if not (tune or recipe.is_calibrated or group_size) and (completed := own.completion(quant, layers)):
            layout = opened.split(tp, pp, ep)
            return _write_completed(opened.for_writing(dtype), completed, output, layout, dtype)
        if not own.may_be_rounded:
            start = (
                "the unquantized model" if own.imported_format else f"{opened.manifest.source} or a float checkpoint"
            )
            raise TrtkitError(
                f"{source.name} is already quantized ({own}), and rounding twice loses accuracy. Start from {start}."
            )
        opened = opened.dequantized()
    _check_kv_cache(recipe, opened)
    layout = opened.split(tp, pp, ep)
    recipe = recipe.fitted(opened.weights.values(), layout)
    _check_coverage(recipe, opened)
    for remark in _remarks(recipe, opened, tune):
        note(remark)
    opened = opened.for_writing(dtype)
    with progress("Loading ModelOpt"):
        from trtkit.quantize.modelopt import modelopt_format, quantizer_for
    modelopt_format(weight_format)  # refuses one that has no quantizer
    # Tuning and calibration run the model, and only they pay for importing transformers and the runtime.
    if tune:
        from trtkit.quantize.tuning.search import tune_checkpoint

        return tune_checkpoint(opened, recipe, output, layout, text, max_kl, bits)
    input_scales: dict[str, float] = {}
    if recipe.is_calibrated:
        from trtkit.quantize.calibration import calibrate_on_text

        recipe, input_scales = calibrate_on_text(opened, recipe, text, output)
    with quantizer_for(recipe, input_scales) as quantizer:
        return write_checkpoint(opened, output, layout, dtype, quantizer)


def _write_completed(model: Model, recipe: Recipe, output: str | Path, layout: Layout, dtype: str) -> Path:
    with progress("Loading ModelOpt"):
        from trtkit.quantize.modelopt import quantizer_for
    with quantizer_for(recipe, {}) as quantizer:
        return write_checkpoint(model, output, layout, dtype, quantizer)


def _check_kv_cache(recipe: Recipe, model: Model) -> None:
    if not recipe.kv_cache.quantized:
        return
    if isinstance(spec := model.manifest.spec, TreeSpec):
        problem = "For a model without a family, only TensorRT-LLM's PyTorch backend has an 8-bit KV cache (fp8)"
        if not spec.no_family:
            problem = "For this model, only the native and PyTorch backends have an 8-bit KV cache"
    elif any(attention.mla for attention in spec.attentions.values()):
        problem = "Only the native backend has an 8-bit KV cache for MLA"
    else:
        return
    raise TrtkitError(f"{problem}, and it needs no calibration. Give --kv-cache to `run` or `serve` instead.")


def _check_coverage(recipe: Recipe, model: Model) -> None:
    if any(map(recipe.covers, model.weights.values())):
        return
    name = model.manifest.source
    if any(map(replace(recipe, layers="all").covers, model.weights.values())):
        raise NothingToQuantizeError(
            f"trtkit finds no FFN in {name}. Add --layers all, to quantize its other projections."
        )
    raise NothingToQuantizeError(f"trtkit recognizes no matrix of {name} that could be quantized.")


def _remarks(recipe: Recipe, model: Model, tune: bool) -> Iterator[str]:
    assert recipe.format
    if misfits := recipe.exceptions:
        yield (
            f"{len(misfits)} parts have no whole groups of {recipe.format.group_size} columns, and are "
            f"{recipe.format.wider}: {_some(misfits)}."
        )
    # A family knows them: they are small, and meant to stay floats.
    if (unknown := unclassified(model.weights.values())) and not stored_family(model.manifest):
        kinds = dict.fromkeys(weight.kind for weight in unknown)
        yield f"{len(unknown)} matrices have no known role, and stay in floating point: {_some(kinds, 12)}."
    if recipe.format.bits == 4 and not tune:
        yield "Plain rounding to 4 bits costs much accuracy. --tune wins much of it back."


def _some(names: Collection[str], most: int = 3) -> str:
    return ", ".join(islice(names, most)) + (f" and {len(names) - most} more" if len(names) > most else "")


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
        yield _requantized(source, recipe, scratch / "checkpoint", dtype)


def _requantized(source: Source, recipe: Recipe, output: Path, dtype: str) -> Path:
    if recipe.format:
        try:
            return quantize(
                source,
                output,
                quant=INT8.name if recipe.completed else recipe.quant,
                layers=recipe.layers,
                group_size=recipe.group_size,
                kv_cache=recipe.kv_cache.dtype,
                dtype=dtype,
            )
        except NothingToQuantizeError as error:
            note(f"{error} For now it stays in floating point.")
    floats = open_model(source).dequantized()
    return write_checkpoint(floats.for_writing(dtype), output, floats.layout, dtype)
