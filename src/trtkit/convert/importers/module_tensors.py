"""Takes the tensors of one quantized module out of a model's, and refuses those that are missing or damaged."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.importers.quantized_tensor import ColumnReader
from trtkit.convert.importers.readers import EXPONENT_DTYPES, scale_values
from trtkit.convert.source_tensors import SourceTensor
from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT8, FLOAT_FORMATS, WeightFormat
from trtkit.storage.tensorfile import TensorInfo

Shape = tuple[int, ...]
FLOATS = tuple(known.dtype for known in FLOAT_FORMATS.values())
INT8, UINT8, INT32, INT64 = (np.dtype(name) for name in ("int8", "uint8", "int32", "int64"))
_GROUP_SCALE_DTYPES = {"float": (*FLOATS, EXPONENT_DTYPES[1]), "e4m3": (FLOAT8,), "e8m0": EXPONENT_DTYPES}


class ModuleTensors:
    """Each tensor is asked for by what follows the module's name, such as ".weight_scale"."""

    def __init__(self, tensors: dict[str, SourceTensor], name: str, owner: str, title: str) -> None:
        self.name = name
        self.has_negative_scales = False
        self._tensors, self._owner, self._title = tensors, owner, title
        self._taken: list[SourceTensor] = []

    @property
    def taken(self) -> tuple[SourceTensor, ...]:
        return tuple(self._taken)

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self._tensors

    def info(self, suffix: str) -> TensorInfo:
        if not self.has(suffix):
            raise TrtkitError(
                f"{self._owner} lacks the tensor {self.name}{suffix}, which its {self._title} config calls for. "
                "Download or quantize it again."
            )
        return self._tensors[self.name + suffix].info

    def take(self, suffix: str, dtypes: Collection[np.dtype[Any]], *shapes: Shape) -> SourceTensor:
        """It must have one of these types, and one of these shapes if any are given."""
        info = self.info(suffix)
        if info.dtype not in dtypes:
            raise self.contradiction(f"{suffix} holds {info.dtype}, not {' or '.join(map(str, dtypes))}")
        if shapes and info.shape not in shapes:
            raise self.contradiction(f"{suffix} has shape {list(info.shape)}, not {list(shapes[0])}")
        self._taken.append(self._tensors.pop(self.name + suffix))
        return self._taken[-1]

    def take_codes(self, suffix: str, *dtypes: np.dtype[Any], may_be_stack: bool = False) -> SourceTensor:
        codes = self.take(suffix, dtypes)
        if len(codes.info.shape) not in (2, 2 + may_be_stack) or 0 in codes.info.shape:
            raise self.contradiction(f"{suffix} has shape {list(codes.info.shape)}, and is no matrix")
        return codes

    def take_group_scales(self, suffix: str, own: WeightFormat, *shapes: Shape) -> SourceTensor:
        """An integer's scale may be negative: AutoRound and our tuning give the sign to the side with more codes."""
        tensor = self.take(suffix, _GROUP_SCALE_DTYPES[own.group_scale_type], *shapes)
        least = self._least(tensor, scale_values(whole(tensor)))
        if least < 0 and not own.is_integer:
            raise self.damaged(tensor, "a negative scale")
        self.has_negative_scales = least < 0
        return tensor

    def take_scales(self, suffix: str, *shapes: Shape, may_be_zero: bool = False) -> NDArray[np.float32]:
        """The few scales of rows, of tensors, or of their inputs."""
        tensor = self.take(suffix, FLOATS, *shapes)
        scales = scale_values(whole(tensor))
        if (least := self._least(tensor, scales)) < 0 or (least == 0 and not may_be_zero):
            raise self.damaged(tensor, "a negative scale" if least else "a scale of zero")
        return scales

    def take_tensor_scales(self, suffix: str, shape: Shape) -> NDArray[np.float32]:
        """One for all of a stack, or one for each of its matrices."""
        stack = shape[:-2]
        return self.take_scales(suffix, stack, (), (1,), (*stack, 1), (*stack, 1, 1))

    def take_row_scales(self, suffix: str, shape: Shape) -> NDArray[np.float32]:
        return self.take_scales(suffix, shape[:-1], (*shape[:-1], 1), may_be_zero=True)

    def take_group_index(self, suffix: str, own: WeightFormat, shape: Shape) -> ColumnReader | None:
        """None where it only says that the groups are consecutive."""
        tensor, columns = self.take(suffix, (INT32, INT64), (*shape[:-2], shape[-1])), shape[-1]
        index, consecutive = whole(tensor).reshape(-1, columns), np.arange(columns) // own.group_size
        if not 0 <= index.min() <= index.max() < own.groups(columns):
            beyond = index.min() if index.min() < 0 else index.max()
            raise self.damaged(tensor, f"the group {beyond}, and its groups are 0 to {own.groups(columns) - 1}")
        if (np.sort(index) != consecutive).any():
            raise self.damaged(tensor, f"groups that do not have {own.group_size} inputs each")
        if (index == consecutive).all():
            return None
        return lambda matrix: whole(tensor).reshape(-1, columns)[matrix].astype(np.int32)

    def skip(self, *suffixes: str) -> None:
        """For those that it may have, and that have no part in its weights."""
        self._taken += [self._tensors.pop(self.name + suffix) for suffix in suffixes if self.has(suffix)]

    def contradiction(self, problem: str) -> TrtkitError:
        """`problem` follows the module's name."""
        return TrtkitError(
            f"The tensors of {self._owner} contradict its {self._title} config: {self.name}{problem}. "
            "Use the config that was saved with these weights, or download the model again."
        )

    def damaged(self, tensor: SourceTensor, what: str) -> TrtkitError:
        return TrtkitError(
            f"{tensor.name} in {self._owner} holds {what}. The file is damaged: download or quantize the model again."
        )

    def _least(self, tensor: SourceTensor, scales: NDArray[np.float32]) -> float:
        least, most = float(scales.min()), float(scales.max())
        if not (math.isfinite(least) and math.isfinite(most)):
            raise self.damaged(tensor, "NaN or infinite values")
        return least


def whole(tensor: SourceTensor) -> NDArray[Any]:
    return tensor.file.read(tensor.name, range(tensor.info.rows)).reshape(tensor.info.shape)


def group_shape(own: WeightFormat, shape: Shape) -> Shape:
    """Of the group scales of such a matrix or stack."""
    return *shape[:-2], -(-shape[-2] // own.group_rows), own.groups(shape[-1])
