"""Arithmetic on runs of a weight's rows. torch is imported only where a type has to narrow, or by the quantizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import to_float32

if TYPE_CHECKING:
    import torch


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    import torch

    found: torch.dtype = getattr(torch, dtype.name)
    return found


def to_torch(values: NDArray[Any]) -> torch.Tensor:
    import torch

    # torch cannot take bfloat16 or FP8 from NumPy, so their bits go as integers.
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(torch_dtype(values.dtype))


def to_numpy(tensor: torch.Tensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    import torch

    return tensor.contiguous().view(torch.uint8).numpy().view(dtype)


def cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rounds to the nearest value. What is too large becomes infinite."""
    if values.dtype == dtype:
        return values
    if dtype == np.float32 and values.dtype != np.float64:
        return to_float32(values)
    return to_numpy(to_torch(values).to(torch_dtype(dtype)), dtype)


def concatenate(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """In their common type, or else in float32."""
    if len({part.dtype for part in parts}) > 1:
        parts = [to_float32(part) for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def row_amax(values: NDArray[Any]) -> NDArray[Any]:
    """Each row's largest magnitude, in the same type; NaN for a row that holds one. A vector is one row.

    Floats of one sign sort as their bits do, and integers are compared many times faster than 16-bit floats.
    """
    unsigned, signed = (f"{kind}{values.dtype.itemsize}" for kind in "ui")
    magnitude = np.array(np.iinfo(signed).max, unsigned)
    most_positive = values.view(signed).max(-1, keepdims=True).view(unsigned) & magnitude
    most_negative = values.view(unsigned).max(-1, keepdims=True) & magnitude
    amax: NDArray[Any] = np.maximum(most_positive, most_negative).view(values.dtype)
    return amax


def all_finite(values: NDArray[Any]) -> bool:
    return bool(np.isfinite(to_float32(row_amax(values.reshape(-1)))).all())
