"""A stored checkpoint, read as the decoder's weights with its ranks merged."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.formats import FP32, SCALE_DTYPE, WeightFormat
from trtkit.model.weights import Weight
from trtkit.storage.manifest import MANIFEST, check_contents, read_manifest
from trtkit.storage.placement import Piece, Placement, input_scale_name, rank_file, scale_name, stored_layout
from trtkit.storage.tensorfile import TensorFile, TensorInfo

# Float32 values, by the decoder's names, of the vectors that TensorRT-LLM's files can hold only rounded.
EXACT_FILE = "exact.safetensors"
ONE_SCALE = TensorInfo((1,), SCALE_DTYPE)


class Checkpoint:
    """Each read is a copy, so memory holds only what the caller keeps. Threads may share one."""

    def __init__(self, folder: str | Path, *, verify: bool = True) -> None:
        """`verify` reads every file once, and refuses one that has changed."""
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder, "checkpoint")
        if verify:
            check_contents(self.folder, self.manifest)
        self.spec = self.manifest.spec
        self.layout = stored_layout(self.manifest.details, self.folder)
        self.files = [TensorFile(self.folder / rank_file(rank)) for rank in range(self.layout.ranks)]
        placement = Placement(self.spec, self.layout)
        self.inventory = placement.weights
        self.formats = self.manifest.recipe.formats_of(self.inventory.values(), self.manifest.dtype)
        for file, expected in zip(self.files, rank_tensors(placement, self.formats), strict=True):
            _check_tensors(file, expected)
        self._pieces = {name: placement.distinct_pieces(name) for name in self.inventory}
        self._exact = TensorFile(self.folder / EXACT_FILE) if EXACT_FILE in self.manifest.files else None
        if self._exact:
            exact = {name: x for name, x in self.inventory.items() if name in self._exact.tensors}
            _check_tensors(self._exact, {name: TensorInfo(x.shape, FP32.dtype) for name, x in exact.items()})
            self.formats |= dict.fromkeys(exact, FP32)
        self.input_scales = {
            name: self._input_scale(self._pieces[name][0])
            for name, weight_format in self.formats.items()
            if weight_format.quantizes_activations
        }

    def block(self, name: str, rows: range | None = None, matrix: int = 0) -> Weight:
        """Consecutive rows (by default all) of a weight or, in a stack of experts or heads, of one matrix.

        Each quantized row comes with its own copy of its scale.
        """
        info, weight_format, input_scale = self.inventory[name], self.formats[name], self.input_scales.get(name)
        _, height, width = info.stack_shape
        rows = range(height) if rows is None else range(rows.start, min(rows.stop, height))
        if self._exact and name in self._exact.tensors:
            return Weight(self._exact.read(name, rows), weight_format)
        shards = [(piece, held) for piece in self._pieces[name] if (held := piece.overlap(matrix, rows))]
        if len(shards) == 1:
            values, scales = self._read(*shards[0], matrix)
            return Weight(values, weight_format, scales, input_scale)
        values = np.empty((len(rows), width), weight_format.dtype)
        scales = np.empty(len(rows), SCALE_DTYPE) if weight_format.quantized else None
        for piece, held in shards:
            shard_values, shard_scales = self._read(piece, held, matrix)
            at = slice(held.start - rows.start, held.stop - rows.start)
            values[at, piece.columns.start : piece.columns.stop] = shard_values.reshape(len(held), -1)
            if scales is not None:
                scales[at] = shard_scales
        return Weight(values if len(info.shape) > 1 else values[:, 0], weight_format, scales, input_scale)

    def _input_scale(self, piece: Piece) -> float:
        return read_input_scale(self.files[piece.rank], input_scale_name(piece.tensor))

    def _read(self, piece: Piece, rows: range, matrix: int) -> tuple[NDArray[Any], NDArray[np.float32] | None]:
        file, first = self.files[piece.rank], piece.stored_row(matrix, rows.start)
        stored = range(first, first + len(rows))
        scales = _row_scales(file, piece.tensor, stored) if self.formats[piece.weight].quantized else None
        return file.read(piece.tensor, stored), scales


def rank_tensors(placement: Placement, formats: Mapping[str, WeightFormat]) -> list[dict[str, TensorInfo]]:
    """For each rank, the tensors that hold its weights and their scales. The writer and the reader both go by this."""
    ranks: list[dict[str, TensorInfo]] = [{} for _ in placement.shapes]
    fused: dict[tuple[int, str], WeightFormat] = {}
    for name, weight_format in formats.items():
        for piece in placement.pieces[name]:
            if (other := fused.setdefault((piece.rank, piece.tensor), weight_format)) != weight_format:
                raise TrtkitError(f"{name} cannot be {weight_format}: it is fused with a matrix that is {other}.")
            tensors, shape = ranks[piece.rank], placement.shapes[piece.rank][piece.tensor]
            tensors[piece.tensor] = TensorInfo(shape, weight_format.dtype)
            if weight_format.quantized:
                scales = shape[:-1] if weight_format.granularity == "channel" else (*shape[:-2], 1)
                tensors[scale_name(piece.tensor)] = TensorInfo(scales, SCALE_DTYPE)
            if weight_format.quantizes_activations:
                tensors[input_scale_name(piece.tensor)] = ONE_SCALE
    return ranks


def read_input_scale(file: TensorFile, name: str) -> float:
    scale = file.view(name) if file.tensors.get(name) == ONE_SCALE else None
    if scale is None or not 0 < scale[0] < np.inf:
        raise TrtkitError(f"{file.path} does not hold a usable {name}. Quantize the model again.")
    return float(scale[0])


def _row_scales(file: TensorFile, tensor: str, rows: range) -> NDArray[np.float32]:
    scales = file.view(scale_name(tensor)).reshape(-1)
    rows_per_scale = file.tensors[tensor].rows // len(scales)
    return scales[np.arange(rows.start, rows.stop) // rows_per_scale]


def _check_tensors(file: TensorFile, expected: Mapping[str, TensorInfo]) -> None:
    for name, info in expected.items():
        if (found := file.tensors.get(name)) != info:
            problem = "it is missing" if found is None else f"it is {found} instead of {info}"
            raise TrtkitError(
                f"{file.path} does not hold {name} as {MANIFEST} describes it: {problem}. Make the checkpoint again."
            )
