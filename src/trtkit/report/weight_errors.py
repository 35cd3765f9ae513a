"""How far each of a candidate's weights lies from the source's, and whether rounding can explain it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.panels import PANEL, unpack_weight
from trtkit.measure.network_weights import Block
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, WeightInfo
from trtkit.progress import counted
from trtkit.report.findings import WeightError
from trtkit.storage.engine_folder import EngineFolder

# How many times the worst case of rounding to nearest a row may be off. GPTQ moves weights on purpose.
_SLACK, _TUNED_SLACK = 1.5, 8.0
# Of the norm. Unrelated matrices differ by about 1.4, and one in 4 bits from its source by 0.1 to 0.3.
_RESEMBLANCE, _UNRELATED = 0.35, 0.7
_TINY = 1e-30
_BROKEN = 1 / _TINY  # the distance of a row that is not finite


class _Rows(NamedTuple):
    """For each row, the norm of:"""

    source: NDArray[Any]
    found: NDArray[Any]
    difference: NDArray[Any]
    bound: NDArray[Any]  # the most that rounding to nearest can differ by

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.difference) / (np.linalg.norm(self.source) + _TINY))


def engine_block(engine: EngineFolder, weights: Mapping[str, WeightInfo]) -> Block:
    return lambda name, rows, matrix: unpack_weight(engine.mapped_weights[name], weights[name].shape, rows, matrix)


def weight_errors(
    weights: Mapping[str, WeightInfo], source: Block, candidate: Block, recipe: Recipe
) -> list[WeightError]:
    """For each weight that differs from the source: the faulty ones first, then by error."""
    errors = []
    for name, info in counted(weights.items(), "Comparing weights", len(weights)):
        if all(_is_same(*pair) for pair in zip(_runs(info, source), _runs(info, candidate), strict=True)):
            continue
        found_format = next(_runs(info, candidate)).format
        pairs = zip(_runs(info, source), _runs(info, candidate), strict=True)
        rows = _Rows(*np.concatenate([_compared(*pair) for pair in pairs], axis=1))
        if not rows.difference.any() and not found_format.quantizes_activations:
            continue
        is_nearest = not (found_format.quantized and (recipe.tuned or recipe.imported_format))
        faulty = int(np.count_nonzero(_is_faulty(rows, is_nearest)))
        lookalike = _lookalike(info, weights, source, candidate) if faulty else None
        errors.append(WeightError(name, rows.error, faulty, len(rows.source), lookalike, str(found_format)))
    return sorted(errors, key=lambda weight: (not weight.faulty_rows, -weight.error))


def weight_faults(errors: list[WeightError]) -> Iterator[str]:
    for weight in errors:
        if weight.resembles:
            yield f"{weight.name} holds the values of {weight.resembles}"
        elif weight.faulty_rows:
            yield f"{weight.name} is further off than rounding allows in {weight.faulty_rows:,} of {weight.rows:,} rows"


def _is_faulty(rows: _Rows, is_nearest: bool) -> NDArray[np.bool_]:
    is_off = rows.difference > _SLACK * rows.bound
    if not is_nearest:
        # In 4 bits the wider slack is more than a row's own norm, and would pass zeros or another matrix.
        is_lost = (rows.found == 0) | ((rows.error > _UNRELATED) & (rows.difference > _UNRELATED * rows.source))
        # Rows take up each other's errors, so a small one may move as far as a usual one.
        is_off &= is_lost | (rows.difference > _TUNED_SLACK * np.maximum(rows.bound, np.sqrt(np.mean(rows.bound**2))))
    return np.asarray(is_off | (rows.difference >= _BROKEN))


def _is_same(source: Weight, found: Weight) -> bool:
    parts = ((getattr(source, x.name), getattr(found, x.name)) for x in fields(Weight))
    return all(x.tobytes() == y.tobytes() if isinstance(x, np.ndarray) and y is not None else x == y for x, y in parts)


def _compared(source: Weight, found: Weight) -> NDArray[Any]:
    """The fields of `_Rows`. A vector is one row."""
    with np.errstate(over="ignore", invalid="ignore"):
        expected, values = np.atleast_2d(source.dequantized(), found.dequantized())
        # Some models hold infinities on purpose, as limits.
        difference = _norms(np.where(values == expected, 0, values - expected))
        expected = np.nan_to_num(expected, posinf=0, neginf=0)
        bound = found.format.error_bound(expected, found.scales)
        return np.stack(
            [_norms(expected), _norms(values), np.nan_to_num(difference, nan=_BROKEN, posinf=_BROKEN), bound]
        )


def _norms(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    norms: NDArray[np.float64] = np.sqrt(np.einsum("ij,ij->i", rows, rows), dtype=np.float64)
    return norms


def _lookalike(info: WeightInfo, weights: Mapping[str, WeightInfo], source: Block, candidate: Block) -> str | None:
    """The source's other matrix that the candidate's resembles, by its first rows.

    Vectors are left out, as the norms of a model are all much alike.
    """
    if len(info.shape) == 1:
        return None
    first_rows = range(min(info.shape[-2], PANEL))
    found = candidate(info.name, first_rows, 0)

    def is_near(other: WeightInfo) -> bool:
        return _Rows(*_compared(source(other.name, first_rows, 0), found)).error < _RESEMBLANCE

    if is_near(info):
        return None
    return next((name for name, other in weights.items() if other.shape == info.shape and is_near(other)), None)


def _runs(info: WeightInfo, block: Block) -> Iterator[Weight]:
    matrices, height, _ = info.stack_shape
    for matrix in range(matrices):
        runs = [range(height)] if len(info.shape) == 1 else info.row_runs(multiple=PANEL, in_cache=True)
        yield from (block(info.name, rows, matrix) for rows in runs)
