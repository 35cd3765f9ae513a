"""The codes of a checkpoint that trtkit wrote in the Hugging Face layout, for a family to read like any tool's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from trtkit.convert.hf_layout.stored_codes import Codes, fold_own
from trtkit.convert.importers.quantized_tensor import AnyTensor, ColumnReader, QuantizedTensor, RowReader
from trtkit.convert.source_tensors import SourceTensor
from trtkit.model.weights import Weight
from trtkit.storage.manifest import Manifest

_RUNS_KEPT = 8  # each thread reads its run once for the codes, and again for each kind of scale


class OwnQuantization:
    may_be_stale = False

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def __str__(self) -> str:
        return "trtkit"

    def fold(self, tensors: Mapping[str, SourceTensor]) -> dict[str, AnyTensor]:
        folded = fold_own(tensors, self._manifest)
        coded = {name: x for name, x in folded.items() if not isinstance(x, SourceTensor)}

        @lru_cache(_RUNS_KEPT)
        def read(name: str, matrix: int, rows: range) -> Weight:
            return coded[name].weight(rows, matrix)

        return {name: x if isinstance(x, SourceTensor) else _as_tensor(name, x, read) for name, x in folded.items()}


def _as_tensor(name: str, codes: Codes, read: Callable[[str, int, range], Weight]) -> QuantizedTensor:
    own = codes.format

    def of_rows(field: str) -> RowReader:
        def reader(matrix: int, rows: range) -> NDArray[Any]:
            values: NDArray[Any] = getattr(read(name, matrix, rows), field)
            return values

        return reader

    def of_columns(field: str) -> ColumnReader:
        return lambda matrix: of_rows(field)(matrix, range(1))

    input_scale = None
    if own.quantizes_activations:  # experts that are stored singly each have one, and the largest clips no input
        matrices = range(codes.shape[0] if len(codes.shape) > 2 else 1)
        input_scale = max(read(name, matrix, range(1)).input_scale or 0 for matrix in matrices)
    return QuantizedTensor(
        name,
        codes.shape,
        own,
        stored=(),
        codes=of_rows("values"),
        scales=of_rows("scales") if own.granularity != "none" else None,
        input_scale=input_scale,
        group_scales=of_rows("group_scales") if own.group_size else None,
        zero_points=of_rows("zero_points") if own.has_zero_points else None,
        input_factors=of_columns("input_factors") if own.has_input_factors else None,
        group_index=of_columns("group_index") if own.has_group_index else None,
    )
