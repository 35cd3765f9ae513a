"""A parameter that stays in its stored format, and that transformers' code takes for a tensor of floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from trtkit.errors import TrtkitError
from trtkit.runtime.transformers.gemms import PackedGemm


class Part(NamedTuple):
    """Rows of a matrix that one stored tensor holds."""

    gemm: PackedGemm
    input_factors: torch.Tensor | None = None
    round_inputs: Callable[[torch.Tensor], torch.Tensor] | None = None

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        if self.input_factors is None and self.round_inputs is None:
            return self.gemm(x)
        scaled = x.float() if self.input_factors is None else x * self.input_factors
        return self.gemm((self.round_inputs(scaled) if self.round_inputs else scaled).to(x.dtype))

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        rows = self.gemm.rows(indices)
        return rows if self.input_factors is None else rows * self.input_factors


@dataclass(frozen=True)
class PackedMatrix:
    """[out, in]. transformers may fuse several stored tensors into one, and reorder their rows."""

    parts: Sequence[Part]
    order: torch.Tensor | None = None  # for each row, its place among the parts' rows; None if they are in order

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        if len(self.parts) == 1:
            result = self.parts[0].multiply(x)
        else:
            result = torch.cat([part.multiply(x) for part in self.parts], -1)
        return result if self.order is None else result.index_select(-1, self.order)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        indices = indices if self.order is None else self.order[indices]
        if len(self.parts) == 1:
            return self.parts[0].rows(indices)
        whole = [part.rows(torch.arange(part.gemm.outputs, device=indices.device)) for part in self.parts]
        return torch.cat(whole)[indices]

    def without_input_rounding(self) -> PackedMatrix:
        return PackedMatrix([part._replace(round_inputs=None) for part in self.parts], self.order)


@dataclass(frozen=True)
class PackedParameter:
    """A matrix, or a stack of experts."""

    matrices: Sequence[PackedMatrix]
    shape: tuple[int, ...]
    transposed: bool  # its last two axes are [in, out]
    quantized: bool
    device: torch.device


class PackedTensor(torch.Tensor):
    """GEMMs, lookups and the choice of an expert use the packed matrices. Any other operation gets floats."""

    packed: PackedParameter
    _floats: torch.Tensor | None
    _experts: dict[int, PackedTensor]

    @staticmethod
    def of(packed: PackedParameter, dtype: torch.dtype) -> PackedTensor:
        tensor: PackedTensor = PackedTensor._make_wrapper_subclass(
            PackedTensor, packed.shape, dtype=dtype, device=packed.device
        )
        tensor.packed, tensor._floats, tensor._experts = packed, None, {}
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if (handler := _HANDLERS.get(getattr(func, "__name__", ""))) is not None:
                result = handler(*args, **(kwargs or {}))
                if result is not NotImplemented:
                    return result
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise TrtkitError("This model changes its weights as it runs, which the transformers backend cannot do.")
        args, kwargs = tree_map_only(cls, cls._as_floats, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def T(self) -> torch.Tensor:  # type: ignore[override]
        return self.t()

    @property
    def mT(self) -> torch.Tensor:  # type: ignore[override]
        return self.transpose(-1, -2)

    def _as_floats(self) -> torch.Tensor:
        """Floats that a model uses in this way are kept so. Codes are dequantized each time."""
        if self._floats is not None:
            return self._floats
        packed = self.packed
        if any(part.round_inputs for matrix in packed.matrices for part in matrix.parts):
            raise TrtkitError(
                "This model multiplies by a quantized matrix in a way whose input cannot be rounded. "
                "Choose a weight-only format."
            )
        every_row = torch.arange(packed.shape[-1 if packed.transposed else -2], device=packed.device)
        stack = torch.stack([matrix.rows(every_row).to(self.dtype) for matrix in packed.matrices])
        floats = (stack.mT if packed.transposed else stack).reshape(packed.shape).contiguous()
        self._floats = None if packed.quantized else floats
        return floats


def _only_matrix(tensor: Any, transposed: bool) -> PackedMatrix | None:
    fits = isinstance(tensor, PackedTensor) and len(tensor.packed.shape) == 2 and tensor.packed.transposed == transposed
    return tensor.packed.matrices[0] if fits else None


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    if not (matrix := _only_matrix(weight, transposed=False)):
        return NotImplemented
    return matrix.multiply(input) if bias is None else matrix.multiply(input).add_(bias)


def _matmul(left: torch.Tensor, right: torch.Tensor) -> Any:
    if isinstance(left, PackedTensor):
        matrix = _only_matrix(left, transposed=False)
        is_plain = right.ndim > 1 and not isinstance(right, PackedTensor)
        return matrix.multiply(right.mT).mT if matrix and is_plain else NotImplemented
    if matrix := _only_matrix(right, transposed=True):
        return matrix.multiply(left)
    assert isinstance(right, PackedTensor)
    if right.packed.transposed and left.ndim == right.ndim == 3 and len(left) == len(right):
        return torch.stack([own.multiply(rows) for own, rows in zip(right.packed.matrices, left, strict=True)])
    return NotImplemented


def _addmm(bias: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, **factors: Any) -> Any:
    matrix = _only_matrix(weight, transposed=True)
    return matrix.multiply(x).add_(bias) if matrix and not factors else NotImplemented


def _embedding(input: torch.Tensor, weight: torch.Tensor, *_: Any, max_norm: float | None = None, **__: Any) -> Any:
    matrix = _only_matrix(weight, transposed=False)
    return matrix.rows(input).to(weight.dtype) if matrix and max_norm is None else NotImplemented


def _expert(stack: Any, index: Any) -> Any:
    is_number = isinstance(index, int) or (isinstance(index, torch.Tensor) and index.ndim == 0)
    if not (isinstance(stack, PackedTensor) and stack.ndim == 3 and is_number):
        return NotImplemented
    if (index := int(index)) not in stack._experts:
        own = stack.packed
        expert = PackedParameter([own.matrices[index]], own.shape[1:], own.transposed, own.quantized, own.device)
        stack._experts[index] = PackedTensor.of(expert, stack.dtype)
    return stack._experts[index]


def _transpose(tensor: PackedTensor, dim0: int = 0, dim1: int = 1) -> Any:
    own, ndim = tensor.packed, tensor.ndim
    if {dim0 % ndim, dim1 % ndim} != {ndim - 2, ndim - 1}:
        return NotImplemented
    shape = (*own.shape[:-2], own.shape[-1], own.shape[-2])
    return PackedTensor.of(
        PackedParameter(own.matrices, shape, not own.transposed, own.quantized, own.device), tensor.dtype
    )


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, PackedTensor):
        return NotImplemented
    wanted = torch.empty(0, dtype=tensor.dtype, device=tensor.device).to(*args, **kwargs)
    if wanted.device != tensor.device:
        return NotImplemented
    return tensor if wanted.dtype == tensor.dtype else PackedTensor.of(tensor.packed, wanted.dtype)


_HANDLERS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),
    "addmm": _addmm,
    "embedding": _embedding,
    "__getitem__": _expert,
    **dict.fromkeys(("t", "transpose"), _transpose),
    "to": _to,
    "float": lambda tensor: _to(tensor, torch.float32),
    "contiguous": lambda tensor: tensor,
}
