"""How ModelOpt stores a stack of experts once it is quantized: most singly, and a few still stacked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.formats import MXFP4, WeightFormat
from trtkit.storage.tensorfile import TensorFile, TensorInfo, TensorWriter

# By a stack's own name, the projections of an expert that its rows are, in equal shares.
_PROJECTIONS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "input_linear": ("gate_proj", "up_proj"),
    "output_linear": ("down_proj",),
}
MXFP4_BLOCK_BYTES = 16


def expert_tensors(stack: str, expert: int) -> list[str]:
    """The names of the matrices into which one expert of a stack is split."""
    holder, _, leaf = stack.removesuffix(".weight").rpartition(".")
    experts = holder if re.search(r"experts?$", holder) else f"{holder}.experts"
    return [f"{experts}.{expert}.{projection}.weight" for projection in _PROJECTIONS.get(leaf, (leaf,))]


class BatchedStack:
    """Experts that are multiplied as one batch, as gpt-oss's and Llama 4's are, and so are stored as [count, in, out].

    Codes and group scales are transposed after packing, and the whole stack has one tensor scale. MXFP4 is stored as
    gpt-oss was released. `upright` is the tensors that the stack would have as [count, out, in].
    """

    def __init__(self, name: str, weight_format: WeightFormat, upright: Mapping[str, TensorInfo]) -> None:
        self.upright, self._name, self._format = upright, name, weight_format

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        return {
            self.stored_name(name): TensorInfo(self._stored_shape(name), x.dtype) for name, x in self.upright.items()
        }

    def stored_name(self, name: str) -> str:
        if self._format == MXFP4:
            return f"{self._name}_blocks" if name == self._name else f"{self._name}_scales"
        return name.replace(f"{self._name}.", f"{self._name}_")

    def is_transposed(self, name: str) -> bool:
        return len(self.upright[name].shape) == 3 and self._format != MXFP4

    def is_shared(self, name: str) -> bool:
        return len(self.upright[name].shape) == 1

    def _stored_shape(self, name: str) -> tuple[int, ...]:
        shape = self.upright[name].shape
        if self.is_transposed(name):
            return shape[0], shape[2], shape[1]
        if self._format == MXFP4 and name == self._name:
            return *shape[:2], shape[2] // MXFP4_BLOCK_BYTES, MXFP4_BLOCK_BYTES
        return () if self.is_shared(name) else shape


class BatchedStackWriter(TensorWriter):
    """Takes the upright tensors, and stores them through `writer`."""

    def __init__(self, stack: BatchedStack, writer: TensorWriter) -> None:
        self.path, self.tensors = writer.path, stack.upright
        self._stack, self._writer = stack, writer
        self._shared: dict[str, bytes] = {}

    def write_flat(self, name: str, values: NDArray[Any], first_element: int) -> None:
        stored, shape = self._stack.stored_name(name), self.tensors[name].shape
        if self._stack.is_transposed(name):
            matrix, row = divmod(first_element // shape[2], shape[1])
            self._writer.write_columns(stored, values, row, matrix)
        elif not self._stack.is_shared(name):
            self._writer.write_flat(stored, values, first_element)
        elif self._shared.setdefault(name, values.tobytes()) == values.tobytes():
            self._writer.write_flat(stored, values, 0)
        else:
            raise TrtkitError(f"This layout has one {stored} for all the experts, and theirs differ.")


class BatchedStackFile(TensorFile):
    """Gives the upright tensors."""

    def __init__(self, stack: BatchedStack, file: TensorFile) -> None:
        self.path: Path = file.path
        self.tensors = dict(stack.upright)
        self._stack, self._file = stack, file

    def view(self, name: str) -> NDArray[Any]:
        stored, shape = self._file.view(self._stack.stored_name(name)), self.tensors[name].shape
        if self._stack.is_transposed(name):
            return stored.swapaxes(1, 2)
        return np.broadcast_to(stored, shape) if self._stack.is_shared(name) else stored.reshape(shape)

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        if rows is None:
            return np.array(self.view(name))
        stored, (_, height, width) = self._stack.stored_name(name), self.tensors[name].shape
        if self._stack.is_transposed(name):
            matrix, row = divmod(rows.start, height)
            return self._file.read_columns(stored, range(row, row + len(rows)), matrix)
        pieces = width // self._file.tensors[stored].shape[-1]  # of a row
        return self._file.read(stored, range(rows.start * pieces, rows.stop * pieces)).reshape(len(rows), width)
