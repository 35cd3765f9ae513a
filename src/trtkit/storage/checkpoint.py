"""A stored checkpoint, read as the decoder's weights with its ranks merged."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT_FORMATS, FP32, SCALE_DTYPE, WeightFormat
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo, join_columns, join_rows
from trtkit.storage.manifest import MANIFEST, Manifest, check_contents, read_manifest
from trtkit.storage.placement import Piece, Placement, rank_file, stored_layout
from trtkit.storage.quantized_tensors import TRTLLM_NAMING, QuantizedTensors
from trtkit.storage.tensorfile import TensorFile, TensorInfo

# Float32 values, by the decoder's names, of the vectors that TensorRT-LLM's files can hold only rounded.
EXACT_FILE = "exact.safetensors"
ONE_SCALE = TensorInfo((1,), SCALE_DTYPE)


class DecoderWeights(ABC):
    """What trtkit's own backends build from.

    Each read is a copy, so memory holds only what the caller keeps. Threads may share one.
    """

    folder: Path
    manifest: Manifest
    spec: ModelSpec
    layout: Layout
    inventory: dict[str, WeightInfo]
    formats: dict[str, WeightFormat]
    input_scales: dict[str, float]  # of the weights whose format quantizes activations

    @abstractmethod
    def block(self, name: str, rows: range | None = None, matrix: int = 0) -> Weight:
        """Consecutive rows (by default all) of a weight or, in a stack of experts or heads, of one matrix.

        Each quantized row comes with its own copy of its scales.
        """


class Checkpoint(DecoderWeights):
    """In TensorRT-LLM's layout."""

    def __init__(self, folder: str | Path, *, verify: bool = True) -> None:
        """`verify` reads every file once, and refuses one that has changed."""
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder, "checkpoint")
        if verify:
            check_contents(self.folder, self.manifest)
        self.spec = self.manifest.family_spec
        self.layout = stored_layout(self.manifest.details, self.folder)
        self.files = [TensorFile(self.folder / rank_file(rank)) for rank in range(self.layout.ranks)]
        placement = Placement(self.spec, self.layout)
        self.inventory = placement.weights
        self.formats = self.manifest.recipe.formats_of(self.inventory.values(), self.manifest.dtype)
        self._contents = rank_contents(placement, self.formats, self.manifest.dtype)
        for file, contents in zip(self.files, self._contents, strict=True):
            _check_tensors(file, contents.tensors)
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
        height = self.inventory[name].stack_shape[1]
        rows = range(height) if rows is None else range(rows.start, min(rows.stop, height))
        if self._exact and name in self._exact.tensors:
            return Weight(self._exact.read(name, rows), FP32)
        # Ranks come in the order of their columns, but each has rows of the queries, the keys and the values.
        shards: dict[int, list[Weight]] = {}
        for piece in self._pieces[name]:
            if held := piece.overlap(matrix, rows):
                shards.setdefault(held.start, []).append(self._read(piece, held, matrix))
        return join_rows([join_columns(shards[start]) for start in sorted(shards)])

    def _input_scale(self, piece: Piece) -> float:
        return self._contents[piece.rank].quantized[piece.tensor].read_input_scale(lambda _: self.files[piece.rank])

    def _read(self, piece: Piece, rows: range, matrix: int) -> Weight:
        file, first = self.files[piece.rank], piece.stored_row(matrix, rows.start)
        stored = range(first, first + len(rows))
        if quantized := self._contents[piece.rank].quantized.get(piece.tensor):
            return replace(quantized.read(lambda _: file, stored), input_scale=self.input_scales.get(piece.weight))
        return Weight(file.read(piece.tensor, stored), self.formats[piece.weight])


@dataclass(frozen=True)
class RankContents:
    tensors: dict[str, TensorInfo]  # all that hold weights and their scales
    quantized: dict[str, QuantizedTensors]  # by the tensor of the codes


def rank_contents(placement: Placement, formats: Mapping[str, WeightFormat], dtype: str) -> list[RankContents]:
    """What each rank's file holds. The writer and the reader both go by this."""
    ranks = [RankContents({}, {}) for _ in placement.shapes]
    fused: dict[tuple[int, str], WeightFormat] = {}
    for name, weight_format in formats.items():
        placement.check_format(name, weight_format)
        groups = weight_format.groups(placement.weights[name].shape[-1]) if weight_format.has_group_index else 0
        for piece in placement.pieces[name]:
            if (other := fused.setdefault((piece.rank, piece.tensor), weight_format)) != weight_format:
                raise TrtkitError(f"{name} cannot be {weight_format}: it is fused with a matrix that is {other}.")
            rank, shape = ranks[piece.rank], placement.shapes[piece.rank][piece.tensor]
            if weight_format.quantized:
                rank.quantized[piece.tensor] = QuantizedTensors(
                    piece.tensor, weight_format, shape, TRTLLM_NAMING, FLOAT_FORMATS[dtype].dtype, groups=groups
                )
                rank.tensors.update(rank.quantized[piece.tensor].tensors)
            else:
                rank.tensors[piece.tensor] = TensorInfo(shape, weight_format.dtype)
    return ranks


def read_input_scale(file: TensorFile, name: str) -> float:
    scale = file.view(name) if file.tensors.get(name) == ONE_SCALE else None
    if scale is None or not 0 < scale[0] < np.inf:
        raise TrtkitError(f"{file.path} does not hold a usable {name}. Quantize the model again.")
    return float(scale[0])


def _check_tensors(file: TensorFile, expected: Mapping[str, TensorInfo]) -> None:
    for name, info in expected.items():
        if (found := file.tensors.get(name)) != info:
            problem = "it is missing" if found is None else f"it is {found} instead of {info}"
            raise TrtkitError(
                f"{file.path} does not hold {name} as {MANIFEST} describes it: {problem}. Make the checkpoint again."
            )
