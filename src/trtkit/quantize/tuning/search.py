"""Tunes a model to a size or to a limit on its KL, and writes the checkpoint."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

from trtkit.convert.model import Model
from trtkit.convert.write import write_checkpoint
from trtkit.errors import AccuracyError, TrtkitError
from trtkit.measure.divergence import check_limit, mean_and_error, with_error
from trtkit.measure.onednn import gemms_in_onednn
from trtkit.measure.reference import transformers_has
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.progress import note
from trtkit.quantize.tuning.allocation import Upgrade, ranked_upgrades, upgraded, within_budget
from trtkit.quantize.tuning.data import Texts, file_texts, with_own_text
from trtkit.quantize.tuning.methods import ByAblation, Method, Quantized, WithGradients
from trtkit.quantize.tuning.resumable import resumable_folder, whole_file
from trtkit.storage.checksums import json_checksum
from trtkit.storage.files import read_json, write_json
from trtkit.storage.output import scratch_beside
from trtkit.version import __version__

GROWTH = 1 / 15  # without --bits: at 8 bits, about what a scale for every 32 weights would cost
_MARGIN = 3  # standard errors: two of the difference from a report, whose sample is no larger
_TRIALS = 4  # each is a pass over the model. There are more only while none has met the limit
_CLOSE_ENOUGH = 0.9  # of the limit


def tune_checkpoint(
    model: Model,
    recipe: Recipe,
    output: str | Path,
    layout: Layout,
    text: str | Path | None,
    max_kl: float | None,
    bits: float | None = None,
) -> Path:
    check_limit(max_kl)
    weights, dtype = list(model.weights.values()), model.manifest.dtype
    room = _room(model, recipe, bits, max_kl)
    with scratch_beside(output) as scratch, gemms_in_onednn():
        given = None if text is None else file_texts(model, Path(text), scratch)  # may be refused, so it comes first
        fingerprint = json_checksum([__version__, repr(model.manifest), repr(recipe), given])
        with resumable_folder(Path(output).expanduser().resolve(), fingerprint) as kept:
            method = _method(model, recipe, _texts(model, given, kept / "texts.json", scratch), kept, scratch)
            costs = method.costs()
            ranking = ranked_upgrades(recipe, weights, dtype, costs)

            def attempt(upgrades: Sequence[Upgrade]) -> tuple[Quantized, Path]:
                chosen = upgraded(recipe, upgrades)
                folder = kept / json_checksum(repr(chosen))[-16:]
                return method.quantize(chosen, folder), folder

            if max_kl is None:
                result, _ = attempt(within_budget(ranking, room))
            else:
                formats = {(x.part_name, recipe.format_of(x, dtype)) for x in weights}
                result = _smallest(max_kl, recipe, ranking, sum(costs.get(key, 0) for key in formats), attempt)
            written = write_checkpoint(result.model, output, layout, "auto")
    final = result.model.manifest.recipe
    note(
        f"{final}: {final.mean_bits(weights, dtype):.2f} bits a weight. "
        f"KL is {with_error(*mean_and_error(result.kl))} on text that was held out."
    )
    return written


def _room(model: Model, recipe: Recipe, bits: float | None, max_kl: float | None) -> float:
    """The bytes that wider formats may add."""
    weights = [x for x in model.weights.values() if recipe.covers(x) and x.role != "head"]
    least, count = recipe.mean_bits(weights, model.manifest.dtype), sum(math.prod(x.shape) for x in weights)
    if bits is None:
        return GROWTH * least * count / 8
    if max_kl is not None:
        raise TrtkitError("--bits sets the size, and --max-kl searches for it. Give one of the two.")
    if not least <= bits < 16:
        raise TrtkitError(
            f"--bits must be below 16, and at least the {math.ceil(100 * least) / 100:g} that {recipe.format} "
            f"takes in this model with its scales, not {bits:g}."
        )
    return (bits - least) * count / 8


def _texts(model: Model, given: Texts | None, file: Path, scratch: Path) -> Texts:
    if not file.exists():
        with whole_file(file) as partial:
            write_json(partial, with_own_text(model, given, scratch)._asdict())
    return Texts(**read_json(file))


def _method(model: Model, recipe: Recipe, texts: Texts, kept: Path, scratch: Path) -> Method:
    if transformers_has(model):
        return WithGradients(model, recipe, texts, kept, scratch)
    note("Better codes need transformers to run the model, and it lacks this family, so they stay the nearest ones.")
    return ByAblation(model, recipe, texts, scratch)


def _smallest(
    max_kl: float,
    recipe: Recipe,
    ranking: Sequence[Upgrade],
    expected_kl: float,
    attempt: Callable[[Sequence[Upgrade]], tuple[Quantized, Path]],
) -> Quantized:
    """With the shortest prefix of `ranking` that is found to meet the limit. `expected_kl` is that of the empty one.

    The estimates say which prefix to try, and each trial corrects their scale.
    """
    expected = [max(expected_kl - saved, 1e-30) for saved in accumulate((x.saved_kl for x in ranking), initial=0.0)]
    too_few, enough, ratio, trials = -1, len(ranking) + 1, 1.0, 0
    best: tuple[Quantized, Path] | None = None
    while enough - too_few > 1 and (best is None or trials < _TRIALS):
        untried = range(too_few + 1, enough)
        count = next((x for x in untried if ratio * expected[x] <= max_kl), untried[-1])
        if best is None and trials >= _TRIALS - 1:  # the error lies elsewhere, as in the KV cache
            count = untried[-1]
        result, folder = attempt(ranking[:count])
        mean, error = mean_and_error(result.kl)
        bound, trials = mean + _MARGIN * error, trials + 1
        note(f"With {count} of {len(ranking)} steps to wider formats, KL is {with_error(mean, error)}.")
        ratio = bound / expected[count]
        if not bound <= max_kl:
            too_few = count
            shutil.rmtree(folder, ignore_errors=True)
            continue
        if best:
            shutil.rmtree(best[1], ignore_errors=True)
        best, enough = (result, folder), count
        if bound >= _CLOSE_ENOUGH * max_kl:
            break
    if best:
        return best[0]
    remedy = "use --layers ffn" if recipe.layers == "all" else "use `trtkit convert`, which does not quantize"
    raise AccuracyError(
        f"No {recipe.quant} checkpoint meets KL {max_kl:g} by {_MARGIN} standard errors. The closest is "
        f"{with_error(mean, error)}, with all parts but one kept as floats. "
        f"Raise the limit, or {'leave out --kv-cache' if recipe.kv_cache.quantized else remedy}."
    )
