"""`quantize --tune` and `--max-kl`: better codes, then a choice of parts to keep as floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtkit.convert.model import Model, open_model
from trtkit.convert.write import write_checkpoint
from trtkit.errors import AccuracyError
from trtkit.measure.ablation import Ablation, native_engine
from trtkit.measure.corpus import Windows
from trtkit.measure.divergence import check_limit, mean_and_error, with_error
from trtkit.measure.reference import transformers_has
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight
from trtkit.progress import note, progress
from trtkit.quantize import calibration, gptq
from trtkit.quantize.data import file_texts, own_texts
from trtkit.quantize.modelopt import quantizer_for
from trtkit.quantize.sensitivity import FfnPart, fewest, ranked_parts, within_budget
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.output import scratch_beside
from trtkit.storage.source import locate

# In standard errors. A later report has as large an error, and two of their difference's come to about three.
_MARGIN = 3


def tune_checkpoint(
    model: Model, recipe: Recipe, output: str | Path, layout: Layout, text: str | Path | None, max_kl: float | None
) -> Path:
    check_limit(max_kl)
    with scratch_beside(output) as scratch:
        given = None if text is None else file_texts(model, Path(text), scratch)  # may be refused, so it comes first
        unquantized = native_engine(model, scratch / "unquantized")
        windows, held_out = given or own_texts(model, unquantized)
        quantized = _quantized(model, recipe, windows, scratch)
        engine = native_engine(quantized, scratch / "quantized")
        ranking = ranked_parts(unquantized, engine, windows)
        trial = _Trial(unquantized, engine, held_out, scratch / "logits")
        kept = within_budget(ranking) if max_kl is None else _meeting(max_kl, ranking, trial, recipe)
        mean, error = trial.kl(kept)
        folder = write_checkpoint(_mixed(model, quantized, kept), output, layout, "auto")
    growth = sum(part.extra_bytes for part in kept) / sum(part.bytes for part in ranking)
    note(
        f"Kept {len(kept)} of {len(ranking)} parts as floats, for {growth:.1%} more FFN bytes. "
        f"KL is {with_error(mean, error)} on text that was held out."
    )
    return folder


class _Trial:
    """The KL on held-out text, with its standard error, for a choice of parts to keep."""

    def __init__(self, unquantized: EngineFolder, quantized: EngineFolder, windows: Windows, file: Path) -> None:
        self._ablation, self._quantized = Ablation(unquantized, windows, file), quantized
        self._results: dict[frozenset[FfnPart], tuple[float, float]] = {}

    def kl(self, kept: Sequence[FfnPart]) -> tuple[float, float]:
        if (key := frozenset(kept)) not in self._results:
            names = self._quantized.mapped_weights.keys() - {name for part in kept for name in part.weights}
            kv_format = self._quantized.manifest.recipe.kv_cache
            with progress(f"Measuring with {len(kept)} parts kept"):
                self._results[key] = mean_and_error(self._ablation.kl(self._quantized, names, kv_format))
        return self._results[key]


def _quantized(model: Model, recipe: Recipe, windows: Windows, scratch: Path) -> Model:
    """With every part quantized."""
    recipe, scales = calibration.calibrate(model, recipe, windows) if recipe.is_calibrated else (recipe, {})
    with quantizer_for(recipe, scales) as quantizer:
        nearest = open_model(locate(write_checkpoint(model, scratch / "nearest", model.layout, "auto", quantizer)))
    if transformers_has(model):
        return gptq.with_gptq_codes(model, nearest, windows, scratch / "codes.safetensors")
    note("GPTQ needs transformers to run the model, and it lacks this family, so the codes stay the nearest ones.")
    return nearest


def _meeting(max_kl: float, ranking: list[FfnPart], trial: _Trial, recipe: Recipe) -> Sequence[FfnPart]:
    def suffices(kept: Sequence[FfnPart]) -> bool:
        mean, error = trial.kl(kept)
        return mean + _MARGIN * error <= max_kl

    most = ranking[:-1] if recipe.layers == "ffn" else ranking  # something must be left to quantize
    if suffices(most):
        return fewest(most, suffices)
    mean, error = trial.kl(most)
    remedy = "use --layers ffn" if recipe.layers == "all" else "use `trtkit convert`, which does not quantize"
    if recipe.kv_cache.quantized:
        remedy = "leave out --kv-cache"
    raise AccuracyError(
        f"No {recipe.quant} checkpoint meets KL {max_kl:g} by {_MARGIN} standard errors. The closest is "
        f"{with_error(mean, error)}, with {len(most)} of {len(ranking)} parts kept as floats. "
        f"Raise the limit, or {remedy}."
    )


def _mixed(source: Model, quantized: Model, kept: Sequence[FfnPart]) -> Model:
    order = list(source.weights)
    names = tuple(part.name for part in sorted(kept, key=lambda part: order.index(part.weights[0])))
    floats = {name for part in kept for name in part.weights}

    def block(name: str, rows: range, matrix: int) -> Weight:
        return (source if name in floats else quantized).block(name, rows, matrix)

    recipe = replace(quantized.manifest.recipe, kept=names)
    return replace(source, manifest=replace(quantized.manifest, recipe=recipe), block=block)
