"""The weights that tuning has rounded so far, on disk, in a file for each layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtkit.convert.model import Model
from trtkit.model.formats import SCALE_DTYPE
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, WeightInfo
from trtkit.quantize.tuning.resumable import whole_file
from trtkit.storage.tensorfile import TensorFile, TensorInfo, TensorWriter

Rows = tuple[WeightInfo, int, Weight]  # a weight, where these rows start among those of its whole stack, and the rows


class TunedWeights:
    def __init__(self, source: Model, recipe: Recipe, input_scales: Mapping[str, float], folder: Path) -> None:
        self._source, self._recipe, self._input_scales, self._folder = source, recipe, input_scales, folder
        self._files: dict[str, TensorFile] = {}  # by weight
        for file in folder.glob("*.safetensors"):
            self._open(file)

    @property
    def model(self) -> Model:
        """Whatever is not rounded yet is the source's."""
        manifest = replace(self._source.manifest, recipe=self._recipe)
        if "head" in self._source.weights and self._recipe.covers(self._source.weights["head"]):
            manifest = replace(manifest, spec=replace(manifest.spec, tied_head=False))
        return replace(self._source, manifest=manifest, block=self._block)

    def has(self, weight: WeightInfo) -> bool:
        return weight.name in self._files

    def store(self, label: str, weights: Iterable[WeightInfo], runs: Iterable[Rows]) -> None:
        """`runs` make up all of `weights`."""
        file = self._folder / f"{label}.safetensors"
        with whole_file(file) as partial:
            writer = TensorWriter(partial, dict(entry for weight in weights for entry in self._tensors(weight)))
            for weight, first_row, rows in runs:
                writer.write(weight.name, rows.values.view(np.uint8), first_row)
                for suffix, scales in ((":scales", rows.scales), (":groups", rows.group_scales)):
                    if scales is not None:
                        writer.write(weight.name + suffix, scales, first_row)
        self._open(file)

    def _tensors(self, weight: WeightInfo) -> Iterator[tuple[str, TensorInfo]]:
        own, (matrices, height, width) = self._recipe.format_of(weight, self._source.manifest.dtype), weight.stack_shape
        yield weight.name, TensorInfo((matrices * height, width), np.dtype(np.uint8))
        if own.granularity != "none":
            yield f"{weight.name}:scales", TensorInfo((matrices * height,), SCALE_DTYPE)
        if own.group_size:
            yield f"{weight.name}:groups", TensorInfo((matrices * height, own.groups(width)), SCALE_DTYPE)

    def _open(self, file: Path) -> None:
        opened = TensorFile(file)
        self._files |= dict.fromkeys(opened.tensors, opened)

    def _block(self, name: str, rows: range, matrix: int) -> Weight:
        if name not in self._files:
            return self._source.block(name, rows, matrix)
        file, weight = self._files[name], self._source.weights[name]
        own, first = self._recipe.format_of(weight, self._source.manifest.dtype), matrix * weight.stack_shape[1]
        run = range(first + rows.start, first + rows.stop)
        scales, group_scales = (
            file.read(key, run) if key in file.tensors else None for key in (f"{name}:scales", f"{name}:groups")
        )
        return Weight(file.read(name, run).view(own.dtype), own, scales, self._input_scales.get(name), group_scales)
