"""The rank files of a checkpoint that is being written."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo, inventory
from trtkit.storage.checkpoint import ONE_SCALE
from trtkit.storage.placement import Placement, input_scale_name, kv_scale_name, rank_file, scale_name
from trtkit.storage.tensorfile import TensorInfo, TensorWriter

_FLOAT32 = np.dtype(np.float32)


class RankFiles:
    """Plans every tensor of every rank. After `create`, blocks of rows can be stored in any order, from any thread."""

    def __init__(self, spec: ModelSpec, layout: Layout, dtype: str, recipe: Recipe) -> None:
        self._dtype, self._recipe, self._writers = dtype, recipe, list[TensorWriter]()
        placement = Placement(spec, layout)
        self._pieces = placement.pieces
        self._tensors: list[dict[str, TensorInfo]] = [{} for _ in placement.shapes]
        for weight in inventory(spec).values():
            for piece in self._pieces[weight.name]:
                tensors, shape = self._tensors[piece.rank], placement.shapes[piece.rank][piece.tensor]
                tensors[piece.tensor] = TensorInfo(shape, self.dtype_of(weight))
                if recipe.covers(weight):
                    scales = shape[:-1] if recipe.scales_each_row else (*shape[:-2], 1)
                    tensors[scale_name(piece.tensor)] = TensorInfo(scales, _FLOAT32)
                if recipe.scales_input_of(weight):
                    tensors[input_scale_name(piece.tensor)] = ONE_SCALE
        self._kv_scales = [_kv_scales(spec, layout, recipe, rank) for rank in range(layout.ranks)]
        for tensors, kv_scales in zip(self._tensors, self._kv_scales, strict=True):
            tensors |= dict.fromkeys(kv_scales, ONE_SCALE)

    @property
    def size(self) -> int:
        return sum(info.nbytes for tensors in self._tensors for info in tensors.values())

    def dtype_of(self, weight: WeightInfo) -> np.dtype[Any]:
        return self._recipe.format_of(weight, self._dtype).dtype

    def create(self, folder: Path) -> None:
        self._writers = [TensorWriter(folder / rank_file(rank), tensors) for rank, tensors in enumerate(self._tensors)]
        for writer, kv_scales in zip(self._writers, self._kv_scales, strict=True):
            for name, scale in kv_scales.items():
                writer.write(name, np.array([scale], _FLOAT32))
            # The rows that pad the vocabulary need a usable scale too.
            if info := writer.tensors.get(name := scale_name("lm_head.weight")):
                writer.write(name, np.ones(info.shape, _FLOAT32))

    def store(self, name: str, matrix: int, rows: range, block: Weight) -> None:
        values = block.values.reshape(len(rows), -1)
        for piece in self._pieces[name]:
            if not (held := piece.overlap(matrix, rows)):
                continue
            writer, first_row = self._writers[piece.rank], piece.stored_row(matrix, held.start)
            at = slice(held.start - rows.start, held.stop - rows.start)
            part = values[at, piece.columns.start : piece.columns.stop]
            if piece.transposed and held != piece.rows:
                raise ValueError(f"{name} is stored transposed, which takes a whole matrix at a time")
            writer.write(piece.tensor, part.T if piece.transposed else part, first_row)
            if block.input_scale is not None:
                writer.write(input_scale_name(piece.tensor), np.array([block.input_scale], _FLOAT32))
            if block.scales is None:
                continue
            if self._recipe.scales_each_row:
                writer.write_flat(scale_name(piece.tensor), block.scales[at], first_row)
            else:
                writer.write_flat(scale_name(piece.tensor), block.scales[:1], matrix - piece.matrices.start)


def _kv_scales(spec: ModelSpec, layout: Layout, recipe: Recipe, rank: int) -> dict[str, float]:
    layers = layout.layers_of(spec, rank // layout.tp)
    scales = recipe.kv_cache.scales[layers.start : layers.stop]
    return {kv_scale_name(index): scale for index, scale in enumerate(scales)}
