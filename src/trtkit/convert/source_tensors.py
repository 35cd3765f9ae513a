"""The tensors of a Hugging Face model or adapter, across all its files."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.pickles import PickleFiles
from trtkit.convert.tensor_names import plain_name, unknown_holders
from trtkit.convert.values import cast
from trtkit.errors import TrtkitError
from trtkit.model.row_runs import row_runs
from trtkit.storage.tensorfile import TensorFile, TensorInfo

_FLOAT32 = np.dtype(np.float32)


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Tensor = TypeVar("_Tensor", bound=_Named)


@dataclass(frozen=True)
class SourceTensor:
    name: str  # as the file spells it
    file: TensorFile | PickleFiles

    @property
    def info(self) -> TensorInfo:
        return self.file.tensors[self.name]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """No kernel has float64, so that is read as float32."""
        return _FLOAT32 if self.info.dtype == np.float64 else self.info.dtype

    def read(self, rows: range | None = None, conv1d: bool = False) -> NDArray[Any]:
        """Rows as floats; with `conv1d`, rows of the transpose, which in a stack must be of one matrix."""
        rows = range(self.info.rows) if rows is None else rows
        if conv1d and len(self.shape) == 3:
            _, height, width = self.shape
            matrix, first = divmod(rows.start, width)
            whole = self.file.read(self.name, range(matrix * height, (matrix + 1) * height))
            values = np.ascontiguousarray(whole[:, first : first + len(rows)].T)
        else:
            values = self.file.read_columns(self.name, rows) if conv1d else self.file.read(self.name, rows)
        return cast(values, _FLOAT32) if values.dtype == np.float64 else values


def equal(first: SourceTensor, second: SourceTensor) -> bool:
    if first is second:
        return True
    runs = row_runs(first.info.rows, math.prod(first.info.row_shape) or 1, in_cache=True)
    return first.info == second.info and all(first.read(x).tobytes() == second.read(x).tobytes() for x in runs)


def open_tensors(paths: Iterable[Path]) -> dict[str, SourceTensor]:
    """By name, less the wrappers' prefixes."""
    paths = list(paths)
    files: list[TensorFile | PickleFiles] = [TensorFile(path) for path in paths if path.suffix == ".safetensors"]
    if pickles := [path for path in paths if path.suffix != ".safetensors"]:
        files.append(PickleFiles(pickles))
    tensors = _by_plain_name(
        ((name, SourceTensor(name, file)) for file in files for name in file.tensors), paths[0].parent
    )
    if empty := next((x.name for key, x in tensors.items() if 0 in x.info.shape and key.endswith(".weight")), None):
        raise TrtkitError(
            f"{empty} in {paths[0].parent} is empty, as when DeepSpeed ZeRO-3 saves weights that it has not gathered. "
            "Run zero_to_fp32.py on the training state, or save with stage3_gather_16bit_weights_on_model_save."
        )
    return tensors


def without_holder(tensors: dict[str, _Tensor], embeddings: Collection[str], owner: str) -> dict[str, _Tensor]:
    """Drops the prefix under which an unknown class holds the decoder, which is found by a name of its embedding."""
    holders = unknown_holders(tensors, embeddings)
    if len(holders) > 1:
        raise TrtkitError(
            f"{owner} holds several models, under {' and '.join(map(repr, holders))}. "
            "Call save_pretrained on the one that you want."
        )
    return (
        _by_plain_name(((key.removeprefix(*holders), x) for key, x in tensors.items()), owner) if holders else tensors
    )


def _by_plain_name(named: Iterable[tuple[str, _Tensor]], owner: object) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for name, tensor in named:
        if (other := tensors.setdefault(plain_name(name), tensor)) is not tensor:
            raise TrtkitError(
                f"{owner} holds one tensor twice, as {other.name} and {tensor.name}. Save the model to an empty folder."
            )
    return tensors
