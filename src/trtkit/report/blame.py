"""Where a candidate's divergence comes from, and whether rounding can explain it."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.model import Model
from trtkit.kernels.panels import PANEL, unpack
from trtkit.measure.ablation import Ablation, native_logits
from trtkit.measure.divergence import Logits, compare
from trtkit.measure.reference import KV_CACHE, Reference
from trtkit.model.kv_format import KvFormat
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo, inventory
from trtkit.progress import counted, progress
from trtkit.report.findings import LayerBlame, WeightError
from trtkit.storage.engine_folder import EngineFolder

# How many times the worst case of rounding to nearest a row may be off. GPTQ moves weights on purpose.
_SLACK, _TUNED_SLACK = 1.5, 8.0
_RESEMBLANCE = 0.25  # unrelated matrices differ by about 1.4 times their norm
_TINY = 1e-30


def weight_errors(source: EngineFolder, candidate: EngineFolder) -> list[WeightError]:
    """For each weight that differs from the source: the faulty ones first, then by error."""
    weights, errors = inventory(source.spec), []
    for name, info in counted(weights.items(), "Comparing weights", len(weights)):
        expected, found = source.mapped_weights[name], candidate.mapped_weights[name]
        if found.format == expected.format and np.array_equal(found.values, expected.values):
            continue
        slack = _TUNED_SLACK if candidate.manifest.recipe.tuned and found.format.quantized else _SLACK
        norms, distances, bounds = np.concatenate([_row_norms(*pair) for pair in _pairs(info, expected, found)], axis=1)
        if not distances.any() and not found.format.quantizes_activations:
            continue
        faulty = int(np.count_nonzero(distances > slack * bounds))
        lookalike = _lookalike(info, found, source) if faulty else None
        error = float(np.linalg.norm(distances) / (np.linalg.norm(norms) + _TINY))
        errors.append(WeightError(name, error, faulty, len(norms), lookalike))
    return sorted(errors, key=lambda weight: (not weight.faulty_rows, -weight.error))


def layer_blame(
    ablation: Ablation, candidate: EngineFolder, differing: list[WeightError], kv_format: KvFormat
) -> list[LayerBlame]:
    """Every layer, and the embedding, the head and the KV cache where they differ. The costliest come first."""
    groups: dict[str | int, list[str]] = defaultdict(list, {index: [] for index in range(candidate.spec.layers)})
    weights = inventory(candidate.spec)
    for weight in (weights[error.name] for error in differing):
        outside = "embedding" if weight.role == "embedding" else "head"  # which takes in the final norm
        groups[outside if weight.layer is None else weight.layer].append(weight.name)
    costs = {
        key: float(ablation.kl(candidate, names).mean()) if names else 0.0
        for key, names in counted(groups.items(), "Trying each layer alone", len(groups))
    }
    if kv_format.quantized:
        costs[KV_CACHE] = float(ablation.kl(candidate, [], kv_format).mean())
    total = max(sum(costs.values()), _TINY)
    blamed = []
    for key, kl in sorted(costs.items(), key=lambda item: -item[1]):
        name, index = (f"layer {key}", key) if isinstance(key, int) else (key, None)
        blamed.append(LayerBlame(name, index, kl, kl / total))
    return blamed


def weight_faults(errors: list[WeightError]) -> Iterator[str]:
    for weight in errors:
        if weight.resembles:
            yield f"{weight.name} holds the values of {weight.resembles}"
        elif weight.faulty_rows:
            yield f"{weight.name} is further off than rounding allows in {weight.faulty_rows:,} of {weight.rows:,} rows"


def setting_faults(source: ModelSpec, candidate: ModelSpec) -> Iterator[str]:
    found = asdict(candidate)
    for name, expected in asdict(source).items():
        if name not in ("tied_head", "family") and found[name] != expected:
            yield f"{name} is {found[name]} instead of {expected}"


def run_kl(reference: Reference, logits: Logits, window: list[int]) -> float:
    """The mean over the reference's first window."""
    with closing(reference.logits()) as windows:
        return float(compare(next(windows), logits, window)["kl"].mean())


def first_wrong_layer(model: Model, unquantized: EngineFolder, window: list[int], max_kl: float) -> int:
    """Where trtkit's own run parts from transformers: both are cut off after some layer, and compared."""
    reference, spec = Reference(model), unquantized.spec

    def is_wrong(layer: int) -> bool:
        reference.run_first(layer + 1, window)
        [found] = native_logits(replace(spec, layers=layer + 1), unquantized.mapped_weights, [window])
        return run_kl(reference, found, window) > max_kl

    with progress("Finding where the runs part"):
        return bisect_left(range(spec.layers - 1), True, key=is_wrong)


def _row_norms(source: Weight, found: Weight) -> NDArray[Any]:
    """[3, rows]: of the source, of the difference, and of the most that rounding to nearest can differ by."""
    expected = source.dequantized()
    norms = _norms(expected)
    with np.errstate(over="ignore", invalid="ignore"):
        distances = np.nan_to_num(_norms(found.dequantized() - expected), nan=1 / _TINY, posinf=1 / _TINY)
    return np.stack([norms, distances, found.format.error_bound(expected, found.scales)])


def _norms(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    norms: NDArray[np.float64] = np.sqrt(np.einsum("ij,ij->i", rows, rows), dtype=np.float64)
    return norms


def _lookalike(info: WeightInfo, found: Weight, source: EngineFolder) -> str | None:
    """The source's other matrix that `found` resembles, by its first rows.

    Vectors are left out, as the norms of a model are all much alike.
    """

    def is_near(other: WeightInfo) -> bool:
        norms, distances, _ = _row_norms(*next(_pairs(info, source.mapped_weights[other.name], found)))
        return bool(np.linalg.norm(distances) < _RESEMBLANCE * np.linalg.norm(norms))

    if len(info.shape) == 1 or is_near(info):
        return None
    return next((x.name for x in inventory(source.spec).values() if x.shape == info.shape and is_near(x)), None)


def _pairs(info: WeightInfo, source: Weight, found: Weight) -> Iterator[tuple[Weight, Weight]]:
    return zip(_runs(info, source), _runs(info, found), strict=True)


def _runs(info: WeightInfo, stored: Weight) -> Iterator[Weight]:
    """An engine's weight as runs of unpacked rows. A vector is one row."""
    if len(info.shape) == 1:
        yield replace(stored, values=stored.values[None])
        return
    matrices, height, width = info.stack_shape
    panels = stored.values.reshape(matrices, *stored.values.shape[-4:])
    for matrix in range(matrices):
        for rows in info.row_runs(multiple=PANEL, in_cache=True):
            values = unpack(panels[matrix, rows.start // PANEL : -(-rows.stop // PANEL)], (len(rows), width))
            scales = stored.scales
            if scales is not None:
                scales = scales.reshape(-1, height)[matrix, rows.start : rows.stop]
            yield replace(stored, values=values, scales=scales)
