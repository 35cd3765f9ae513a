"""The rank files of a checkpoint that is being written."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from trtkit.model.formats import SCALE_DTYPE
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.storage.checkpoint import ONE_SCALE, rank_contents
from trtkit.storage.placement import HEAD_TENSOR, Placement, kv_scale_name, rank_file
from trtkit.storage.tensorfile import TensorWriter


class RankFiles:
    """Plans every tensor of every rank. After `create`, runs of rows can be stored in any order, from any thread."""

    def __init__(self, spec: ModelSpec, layout: Layout, dtype: str, recipe: Recipe) -> None:
        placement = Placement(spec, layout)
        self.formats = recipe.formats_of(placement.weights.values(), dtype)
        self._pieces = placement.pieces
        self._contents = rank_contents(placement, self.formats, dtype)
        self._kv_scales = [_kv_scales(spec, layout, recipe, rank) for rank in range(layout.ranks)]
        self._tensors = [
            contents.tensors | dict.fromkeys(kv_scales, ONE_SCALE)
            for contents, kv_scales in zip(self._contents, self._kv_scales, strict=True)
        ]
        self._writers: list[TensorWriter] = []

    @property
    def size(self) -> int:
        return sum(info.nbytes for tensors in self._tensors for info in tensors.values())

    def create(self, folder: Path) -> None:
        self._writers = [TensorWriter(folder / rank_file(rank), tensors) for rank, tensors in enumerate(self._tensors)]
        for writer, contents, kv_scales in zip(self._writers, self._contents, self._kv_scales, strict=True):
            for name, scale in kv_scales.items():
                writer.write(name, np.array([scale], SCALE_DTYPE))
            # The rows that pad the vocabulary need a usable scale too.
            if head := contents.quantized.get(HEAD_TENSOR):
                head.fill_scales(writer)

    def store(self, name: str, matrix: int, rows: range, weight: Weight) -> None:
        """`weight` is those rows of that matrix."""
        if weight.format != self.formats[name]:
            raise ValueError(f"{name} is planned as {self.formats[name]}, and came as {weight.format}")
        for piece in self._pieces[name]:
            if not (held := piece.overlap(matrix, rows)):
                continue
            writer, first_row = self._writers[piece.rank], piece.stored_row(matrix, held.start)
            shard = weight.select(slice(held.start - rows.start, held.stop - rows.start), piece.columns)
            if piece.transposed and held != piece.rows:
                raise ValueError(f"{name} is stored transposed, which takes a whole matrix at a time")
            if quantized := self._contents[piece.rank].quantized.get(piece.tensor):
                quantized.write(writer, first_row, shard)
            else:
                writer.write(piece.tensor, shard.values.T if piece.transposed else shard.values, first_row)


def _kv_scales(spec: ModelSpec, layout: Layout, recipe: Recipe, rank: int) -> dict[str, float]:
    layers = layout.layers_of(spec, rank // layout.tp)
    scales = recipe.kv_cache.scales[layers.start : layers.stop]
    return {kv_scale_name(index): scale for index, scale in enumerate(scales)}
