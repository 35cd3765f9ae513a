"""The rank files of a checkpoint that is being written."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from trtkit.model.formats import SCALE_DTYPE
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.storage.checkpoint import ONE_SCALE, rank_tensors
from trtkit.storage.placement import HEAD_TENSOR, Placement, input_scale_name, kv_scale_name, rank_file, scale_name
from trtkit.storage.tensorfile import TensorWriter


class RankFiles:
    """Plans every tensor of every rank. After `create`, runs of rows can be stored in any order, from any thread."""

    def __init__(self, spec: ModelSpec, layout: Layout, dtype: str, recipe: Recipe) -> None:
        placement = Placement(spec, layout)
        self.formats = recipe.formats_of(placement.weights.values(), dtype)
        self._pieces = placement.pieces
        self._tensors = rank_tensors(placement, self.formats)
        self._kv_scales = [_kv_scales(spec, layout, recipe, rank) for rank in range(layout.ranks)]
        for tensors, kv_scales in zip(self._tensors, self._kv_scales, strict=True):
            tensors |= dict.fromkeys(kv_scales, ONE_SCALE)
        self._writers: list[TensorWriter] = []

    @property
    def size(self) -> int:
        return sum(info.nbytes for tensors in self._tensors for info in tensors.values())

    def create(self, folder: Path) -> None:
        self._writers = [TensorWriter(folder / rank_file(rank), tensors) for rank, tensors in enumerate(self._tensors)]
        for writer, kv_scales in zip(self._writers, self._kv_scales, strict=True):
            for name, scale in kv_scales.items():
                writer.write(name, np.array([scale], SCALE_DTYPE))
            # The rows that pad the vocabulary need a usable scale too.
            if info := writer.tensors.get(name := scale_name(HEAD_TENSOR)):
                writer.write(name, np.ones(info.shape, SCALE_DTYPE))

    def store(self, name: str, matrix: int, rows: range, weight: Weight) -> None:
        """`weight` is those rows of that matrix."""
        if weight.format != self.formats[name]:
            raise ValueError(f"{name} is planned as {self.formats[name]}, and came as {weight.format}")
        values = weight.values.reshape(len(rows), -1)
        for piece in self._pieces[name]:
            if not (held := piece.overlap(matrix, rows)):
                continue
            writer, first_row = self._writers[piece.rank], piece.stored_row(matrix, held.start)
            at = slice(held.start - rows.start, held.stop - rows.start)
            shard = values[at, piece.columns.start : piece.columns.stop]
            if piece.transposed and held != piece.rows:
                raise ValueError(f"{name} is stored transposed, which takes a whole matrix at a time")
            writer.write(piece.tensor, shard.T if piece.transposed else shard, first_row)
            if weight.input_scale is not None:
                writer.write(input_scale_name(piece.tensor), np.array([weight.input_scale], SCALE_DTYPE))
            if weight.format.quantized:
                assert weight.scales is not None
                if weight.format.granularity == "channel":
                    writer.write_flat(scale_name(piece.tensor), weight.scales[at], first_row)
                else:
                    writer.write_flat(scale_name(piece.tensor), weight.scales[:1], matrix - piece.matrices.start)


def _kv_scales(spec: ModelSpec, layout: Layout, recipe: Recipe, rank: int) -> dict[str, float]:
    layers = layout.layers_of(spec, rank // layout.tp)
    scales = recipe.kv_cache.scales[layers.start : layers.stop]
    return {kv_scale_name(index): scale for index, scale in enumerate(scales)}
