"""Reads back the quantized matrices of a folder that trtkit wrote, whose manifest says what to expect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Protocol

from trtkit.convert.hf_layout.stacks import MXFP4_BLOCK_BYTES, BatchedStack, BatchedStackFile, expert_tensors
from trtkit.convert.source_tensors import SourceTensor
from trtkit.errors import TrtkitError
from trtkit.model.formats import INT8, MXFP4, WeightFormat
from trtkit.model.weights import Weight, join_rows
from trtkit.storage.manifest import MANIFEST, Manifest
from trtkit.storage.modelopt_layout import DEEPSEEK_NAMING, hf_tensors
from trtkit.storage.quantized_tensors import QuantizedTensors
from trtkit.storage.tensorfile import TensorFile

# In a manifest's details, the stacks of experts that are stored singly, and those that are still stacked.
SPLIT_STACKS, BATCHED_STACKS = "split_stacks", "batched_stacks"


class Codes(Protocol):
    """A quantized matrix or stack, in whichever tensors hold it."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Always [..., out, in]."""

    @property
    def format(self) -> WeightFormat: ...

    def weight(self, rows: range, matrix: int = 0) -> Weight: ...


@dataclass(frozen=True)
class _StoredMatrix:
    shape: tuple[int, ...]
    format: WeightFormat
    tensors: QuantizedTensors
    file: TensorFile

    def weight(self, rows: range, matrix: int = 0) -> Weight:
        first = matrix * self.shape[-2]
        return self.tensors.read(lambda _: self.file, range(first + rows.start, first + rows.stop))


@dataclass(frozen=True)
class _SplitStack:
    shape: tuple[int, ...]
    format: WeightFormat
    experts: Sequence[Sequence[Codes]]

    def weight(self, rows: range, matrix: int = 0) -> Weight:
        parts, first = [], 0
        for single in self.experts[matrix]:
            if wanted := range(single.shape[0])[max(rows.start - first, 0) : max(rows.stop - first, 0)]:
                parts.append(single.weight(wanted))
            first += single.shape[0]
        return join_rows(parts)


def fold_own(tensors: Mapping[str, SourceTensor], manifest: Manifest) -> dict[str, SourceTensor | Codes]:
    """Replaces the tensors of each quantized matrix or stack by one entry, under its released name."""
    formats = [*manifest.recipe.formats, INT8]  # a head may be INT8, or lack the others' input scale
    formats = list(dict.fromkeys([*formats, *(own.weight_only for own in formats)]))
    folded: dict[str, SourceTensor | Codes] = dict(tensors)
    batched = manifest.details.get(BATCHED_STACKS, [])
    singles = [
        name.rpartition("_scale")[0] for name in tensors if name.endswith((".weight_scale", ".weight_scale_inv"))
    ]
    # A matrix that is no module's weight, such as Ergo's shared expert, has its scales under its whole name.
    singles = [bare if (bare := name.removesuffix(".weight")) in tensors else name for name in singles]
    for name in (*singles, *batched):
        fitting = _fitting(name, tensors, formats, manifest.dtype, is_batched=name in batched)
        # One format's tensors may be some of another's.
        if not (found := max(fitting, key=lambda fit: len(fit[1]), default=None)):
            raise _mismatch(name)
        for stored in found[1]:
            del folded[stored]
        folded[name] = found[0]
    for name in manifest.details.get(SPLIT_STACKS, []):
        restack(folded, name)
    return folded


def restack(tensors: dict[str, SourceTensor | Codes], stack: str) -> None:
    """Replaces experts that were split from this stack by the stack."""
    experts: list[list[Codes]] = []
    for expert in count():
        if not (singles := [tensors.pop(name) for name in expert_tensors(stack, expert) if name in tensors]):
            break
        experts.append([single for single in singles if not isinstance(single, SourceTensor)])
    kinds = {(single.shape, single.format) for singles_of in experts for single in singles_of}
    shares = len(expert_tensors(stack, 0))
    if len(kinds) != 1 or any(len(expert) != shares for expert in experts):
        raise TrtkitError(f"The experts that make up {stack} are missing in part, or differ in shape or format.")
    (rows, columns), weight_format = kinds.pop()
    tensors[stack] = _SplitStack((len(experts), shares * rows, columns), weight_format, experts)


def _fitting(
    name: str, tensors: Mapping[str, SourceTensor], formats: Sequence[WeightFormat], dtype: str, *, is_batched: bool
) -> Iterator[tuple[_StoredMatrix, list[str]]]:
    """The matrix in each format that the files agree with, and the tensors that it then takes up."""
    for own in formats:
        is_blocks = is_batched and own == MXFP4
        codes = tensors.get(f"{name}_blocks" if is_blocks else name)
        if not codes or not isinstance(file := codes.file, TensorFile):
            continue
        if len(shape := codes.info.shape) != 2 + is_batched + is_blocks:
            continue
        if is_blocks:
            shape = (*shape[:2], shape[2] * MXFP4_BLOCK_BYTES)
        elif is_batched:
            shape = (shape[0], shape[2], shape[1])
        shape = (*shape[:-2], shape[-2] * (1 + (own.element == "int4")), shape[-1] * (1 + (own.element == "fp4")))
        if not own.fits(*shape[-2:]):
            continue
        for row_parallel in (False, True):
            upright = hf_tensors(name, own, shape, dtype, row_parallel=row_parallel)
            if f"{name}_scale_inv" in tensors:
                upright = replace(upright, naming=DEEPSEEK_NAMING)
            stack = BatchedStack(name, own, upright.tensors) if is_batched else None
            expected = (stack or upright).tensors
            if all(file.tensors.get(tensor) == info for tensor, info in expected.items()):
                yield (
                    _StoredMatrix(shape, own, upright, BatchedStackFile(stack, file) if stack else file),
                    list(expected),
                )


def _mismatch(name: str) -> TrtkitError:
    return TrtkitError(f"The files do not hold {name} as {MANIFEST} describes it. Make the folder again.")
