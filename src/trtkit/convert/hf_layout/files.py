"""The safetensors files of a Hugging Face folder that is being written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from trtkit.convert.hf_layout.encoding import EncodedMatrix, Encoding
from trtkit.convert.hf_layout.stacks import BatchedStack, BatchedStackWriter, expert_tensors
from trtkit.convert.values import cast
from trtkit.model.formats import WeightFormat
from trtkit.model.weights import Weight
from trtkit.storage.files import write_json
from trtkit.storage.source import WEIGHT_FILES
from trtkit.storage.tensorfile import TensorInfo, TensorWriter

MAX_SHARD_BYTES = 5 * 10**9  # as transformers 4 shards
_ONE_FILE, _INDEX = WEIGHT_FILES[:2]


@dataclass(frozen=True)
class PlannedWeight:
    name: str  # as released
    shape: tuple[int, ...]  # with matrices as [out, in]
    format: WeightFormat
    transposed: bool = False  # as floats, it is stored [in, out]
    batched: bool = False  # see `BatchedStack`
    row_parallel: bool = False


class HfFiles:
    """Plans every tensor. After `create`, runs of rows can be stored in any order, from any thread.

    `copies` are further tensors, which the caller fills through `writers`.
    """

    def __init__(
        self, weights: Iterable[PlannedWeight], copies: Mapping[str, TensorInfo], dtype: str, encoding: Encoding
    ) -> None:
        self._weights = {weight.name: weight for weight in weights}
        self._dtype, self._encoding = dtype, encoding
        self._matrices: dict[str, EncodedMatrix] = {}
        self._batched: dict[str, BatchedStack] = {}
        self.module_formats: dict[str, WeightFormat] = {}  # of the quantized ones
        self.split_stacks: list[str] = []
        self.writers: dict[str, TensorWriter] = {}
        # The tensors of one entry stay in one file.
        self._entries: dict[str, Mapping[str, TensorInfo]] = {}
        for weight in self._weights.values():
            self._plan(weight)
        self._entries |= {name: {name: info} for name, info in copies.items()}

    @property
    def size(self) -> int:
        return sum(map(_bytes, self._entries.values()))

    @property
    def batched_stacks(self) -> list[str]:
        return list(self._batched)

    @property
    def float_modules(self) -> list[str]:
        floats = (name for name in self._entries if name not in self._matrices and not name.endswith("bias"))
        return [name.removesuffix(".weight") for name in floats if len(self._entries[name][name].shape) > 1]

    def create(self, folder: Path) -> None:
        shards, filled = list[list[str]]([[]]), 0
        for name, tensors in self._entries.items():
            if filled and filled + _bytes(tensors) > MAX_SHARD_BYTES:
                shards.append([])
                filled = 0
            shards[-1].append(name)
            filled += _bytes(tensors)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            file = _ONE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors = {tensor: info for name in names for tensor, info in self._entries[name].items()}
            self.writers |= dict.fromkeys(names, TensorWriter(folder / file, tensors))
            weight_map |= dict.fromkeys(tensors, file)
        for name, stack in self._batched.items():
            self.writers[name] = BatchedStackWriter(stack, self.writers[name])
        if len(shards) > 1:
            write_json(folder / _INDEX, {"metadata": {"total_size": self.size}, "weight_map": weight_map})

    def store(self, name: str, matrix: int, rows: range, weight: Weight) -> None:
        """`weight` is those rows of that matrix. Where floats are planned, any others are converted."""
        planned = self._weights[name]
        height = planned.shape[-2:][0]
        if not planned.format.quantized:
            values = cast(weight.dequantized() if weight.format.quantized else weight.values, planned.format.dtype)
            if planned.transposed:
                self.writers[name].write_columns(name, values, rows.start, matrix)
            else:
                self.writers[name].write(name, values, matrix * height + rows.start)
        elif name in self._matrices:
            self._matrices[name].write(self.writers[name], matrix * height + rows.start, weight)
        else:
            names = expert_tensors(name, matrix)
            share = height // len(names)
            for single, first in zip(names, range(0, height, share), strict=True):
                start, stop = max(rows.start, first), min(rows.stop, first + share)
                if start < stop:
                    held = weight.select(slice(start - rows.start, stop - rows.start))
                    self._matrices[single].write(self.writers[single], start - first, held)

    def _plan(self, weight: PlannedWeight) -> None:
        name, shape = weight.name, weight.shape
        if not weight.format.quantized:
            stored = (*shape[:-2], shape[-1], shape[-2]) if weight.transposed else shape
            self._entries[name] = {name: TensorInfo(stored, weight.format.dtype)}
        elif len(shape) == 2:
            self._plan_matrix(name, shape, weight)
        elif weight.batched and self._encoding.keeps_batched_stacks:
            self._plan_matrix(name, shape, weight)
            self._batched[name] = BatchedStack(name, weight.format, self._entries[name])
            self._entries[name] = self._batched[name].tensors
        else:
            self.split_stacks.append(name)
            for expert in range(shape[0]):
                names = expert_tensors(name, expert)
                for single in names:
                    self._plan_matrix(single, (shape[1] // len(names), shape[2]), weight)

    def _plan_matrix(self, name: str, shape: tuple[int, ...], of: PlannedWeight) -> None:
        matrix = self._encoding.matrix(name, of.format, shape, self._dtype, row_parallel=of.row_parallel)
        self._matrices[name], self._entries[name] = matrix, matrix.tensors
        self.module_formats[name.removesuffix(".weight")] = of.format


def _bytes(tensors: Mapping[str, TensorInfo]) -> int:
    return sum(info.nbytes for info in tensors.values())
