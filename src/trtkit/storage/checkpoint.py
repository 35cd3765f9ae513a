"""A stored checkpoint, read as the decoder's weights with its ranks merged."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.formats import float_format
from trtkit.model.recipe import CODE_DTYPES, FLOAT_DTYPES
from trtkit.model.weights import Weight, inventory
from trtkit.storage.manifest import MANIFEST, check_contents, read_manifest
from trtkit.storage.placement import Piece, Placement, input_scale_name, rank_file, scale_name, stored_layout
from trtkit.storage.tensorfile import TensorFile, TensorInfo

# Float32 values, by the decoder's names, of the vectors that TensorRT-LLM's files can hold only rounded.
EXACT_FILE = "exact.safetensors"
ONE_SCALE = TensorInfo((1,), np.dtype(np.float32))


class Checkpoint:
    """Reads copy from the files, so memory holds only what the caller keeps. Threads may share one."""

    def __init__(self, folder: str | Path, *, verify: bool = True) -> None:
        """`verify` reads every file once, and refuses one that has changed."""
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder, "checkpoint")
        if verify:
            check_contents(self.folder, self.manifest)
        self.spec = self.manifest.spec
        self.inventory = inventory(self.spec)
        self.layout = stored_layout(self.manifest.details, self.folder)
        self.files = [TensorFile(self.folder / rank_file(rank)) for rank in range(self.layout.ranks)]
        placement = Placement(self.spec, self.layout)
        for file, shapes in zip(self.files, placement.shapes, strict=True):
            _check_tensors(file, shapes)
        self._exact = TensorFile(self.folder / EXACT_FILE) if EXACT_FILE in self.manifest.files else None
        self._pieces = {name: _without_copies(pieces) for name, pieces in placement.pieces.items()}
        scaled = filter(self.manifest.recipe.scales_input_of, self.inventory.values())
        self.input_scales = {weight.name: self._input_scale(self._pieces[weight.name][0]) for weight in scaled}

    def weight(self, name: str) -> Weight:
        """A whole weight, in the shape that the inventory gives."""
        shape = self.inventory[name].shape
        if len(shape) < 3:
            return self.block(name)
        matrices = [self.block(name, matrix=matrix) for matrix in range(shape[0])]
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        values = np.stack([matrix.values for matrix in matrices])
        return replace(matrices[0], values=values, scales=np.stack(scales) if scales else None)

    def block(self, name: str, rows: range | None = None, matrix: int = 0) -> Weight:
        """Consecutive rows (by default all) of a weight or, in a stack of experts or heads, of one matrix."""
        info, pieces = self.inventory[name], self._pieces[name]
        _, height, width = info.stack_shape
        rows = range(height) if rows is None else range(rows.start, min(rows.stop, height))
        if self._exact and name in self._exact.tensors:
            return Weight.floats(self._exact.read(name, rows))
        parts = [(piece, held) for piece in pieces if (held := piece.overlap(matrix, rows))]
        if len(parts) == 1:
            return self._weight(name, *self._read(*parts[0], matrix))
        dtype = self.files[pieces[0].rank].tensors[pieces[0].tensor].dtype
        values = np.empty((len(rows), width), dtype)
        scales = np.empty(len(rows), np.float32) if dtype in CODE_DTYPES.values() else None
        for piece, held in parts:
            (part, part_scales), at = (
                self._read(piece, held, matrix),
                slice(held.start - rows.start, held.stop - rows.start),
            )
            values[at, piece.columns.start : piece.columns.stop] = part.reshape(len(held), -1)
            if scales is not None:
                scales[at] = part_scales
        return self._weight(name, values if len(info.shape) > 1 else values[:, 0], scales)

    def _weight(self, name: str, values: NDArray[Any], scales: NDArray[np.float32] | None) -> Weight:
        held_as = self.manifest.recipe.quantized_format_of(self.inventory[name]) or float_format(values.dtype)
        return Weight(values, held_as, scales, self.input_scales.get(name))

    def _input_scale(self, piece: Piece) -> float:
        return read_input_scale(self.files[piece.rank], input_scale_name(piece.tensor))

    def _read(self, piece: Piece, rows: range, matrix: int) -> tuple[NDArray[Any], NDArray[np.float32] | None]:
        file, first = self.files[piece.rank], piece.stored_row(matrix, rows.start)
        stored = range(first, first + len(rows))
        values = file.read(piece.tensor, stored)
        return values, _scales(file, piece.tensor, stored) if values.dtype in CODE_DTYPES.values() else None


def read_input_scale(file: TensorFile, name: str) -> float:
    scale = file.view(name) if file.tensors.get(name) == ONE_SCALE else None
    if scale is None or not 0 < scale[0] < np.inf:
        raise TrtkitError(f"{file.path} does not hold a usable {name}. Quantize the model again.")
    return float(scale[0])


def _scales(file: TensorFile, tensor: str, rows: range) -> NDArray[np.float32]:
    scales = file.view(scale_name(tensor)).reshape(-1)
    rows_to_a_scale = file.tensors[tensor].rows // len(scales)
    return scales[np.arange(rows.start, rows.stop) // rows_to_a_scale]


def _without_copies(pieces: list[Piece]) -> list[Piece]:
    return list(
        {(piece.matrices, piece.rows, piece.columns): piece for piece in pieces if not piece.transposed}.values()
    )


def _check_tensors(file: TensorFile, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        found, scale = file.tensors.get(name), file.tensors.get(scale_name(name))
        if found and found.shape == shape:
            if found.dtype in FLOAT_DTYPES.values():
                continue
            if found.dtype in CODE_DTYPES.values() and scale and scale.shape in (shape[:-1], (*shape[:-2], 1)):
                continue
        raise TrtkitError(f"{file.path} does not hold {name} as {MANIFEST} describes it. Make the checkpoint again.")
